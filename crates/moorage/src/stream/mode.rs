//! What a stream's uses must do, in one word, so that a plain use checks it with one load.

/// Flags in the low half, and in the high half a serial number, which rises with each capture scope
/// that begins and each capture that Moorage notices. The lowest bit is never set: see [`Start`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Mode(pub(super) u64);

impl Mode {
    /// Every use ends with an event.
    pub(super) const EAGER: u64 = 2;
    /// A capture may begin unannounced, so every use asks the driver.
    pub(super) const ASKS: u64 = 4;
    /// The stream was capturing when the driver was last asked.
    pub(super) const CAPTURING: u64 = 8;
    pub(super) const FAILED: u64 = 16;
    /// Only the stream's user may record, since the stream may vanish.
    pub(super) const FOREIGN: u64 = 32;
    /// Added once for each open capture scope, in which likewise only the stream's user may record.
    pub(super) const SCOPE: u64 = 64;
    pub(super) const SERIAL: u64 = 1 << 32;

    #[inline(always)]
    fn flags(self) -> u64 {
        self.0 % Self::SERIAL
    }

    #[inline(always)]
    pub(super) fn serial(self) -> u32 {
        (self.0 / Self::SERIAL) as u32
    }

    /// Whether a use needs no driver call and no check.
    #[inline(always)]
    pub(super) fn is_plain(self) -> bool {
        self.flags() == 0
    }

    #[inline(always)]
    pub(super) fn has(self, flag: u64) -> bool {
        self.0 & flag != 0
    }

    /// Whether only the stream's user may record, so that a lazy fence would never pass.
    pub(super) fn is_private(self) -> bool {
        self.flags() >= Self::FOREIGN
    }

    pub(super) fn records_each_use(self) -> bool {
        self.is_private() || self.has(Self::EAGER)
    }

    /// Whether the stream's user is allowed to capture on it now.
    pub(super) fn allows_capture(self) -> bool {
        self.is_private() || self.has(Self::ASKS)
    }

    pub(super) fn may_be_capturing(self) -> bool {
        self.allows_capture() || self.has(Self::CAPTURING)
    }
}

/// How a use began, in one word. A simple use keeps the plain mode that it found. So if the stream's mode
/// is still that word, the use is simple, the stream plain, and no capture has come and gone.
#[derive(Clone, Copy, Debug)]
pub(super) struct Start(pub(super) u64);

impl Start {
    const NOT_SIMPLE: u64 = 1;
    const PROMPT: u64 = 2;
    const IN_CAPTURE: u64 = 4;

    /// A use outside a capture, whose end need only read the stream's epoch unless it is `prompt`.
    #[inline(always)]
    pub(super) fn simple(plain: Mode, prompt: bool) -> Self {
        Self(plain.0 | (u64::from(prompt) * (Self::NOT_SIMPLE | Self::PROMPT)))
    }

    pub(super) fn new(mode: Mode, prompt: bool, in_capture: bool, has_others: bool) -> Self {
        let is_involved = in_capture || has_others;
        let flags = (u64::from(is_involved) * Self::NOT_SIMPLE)
            | (u64::from(in_capture) * Self::IN_CAPTURE);
        Self(Self::simple(Mode(mode.0 - mode.flags()), prompt).0 | flags)
    }

    #[inline(always)]
    pub(super) fn ends_simply_in(self, mode: Mode) -> bool {
        self.0 == mode.0
    }

    pub(super) fn serial(self) -> u32 {
        Mode(self.0).serial()
    }

    pub(super) fn is_prompt(self) -> bool {
        self.0 & Self::PROMPT != 0
    }

    pub(super) fn is_in_capture(self) -> bool {
        self.0 & Self::IN_CAPTURE != 0
    }
}
