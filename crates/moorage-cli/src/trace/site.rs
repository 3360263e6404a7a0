//! Where in a program an allocation was made.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;

/// PyTorch's own packages and modules. They tell its source tree from a user's folder named `torch`.
const IN_PYTORCH: &str = "amp ao autograd backends cuda distributed distributions export func \
    functional.py fx jit library.py nested nn optim overrides.py profiler serialization.py sparse \
    storage.py utils";
/// PyTorch's files that are on most stacks, for snapshots whose paths were cut to the file's name.
const FILES_OF_PYTORCH: &str = "_contextlib.py _ops.py _tensor.py activation.py adam.py adamw.py \
    batchnorm.py checkpoint.py container.py conv.py dropout.py function.py functional.py graph.py \
    linear.py module.py normalization.py optimizer.py pooling.py sgd.py sparse.py storage.py";
const NATIVE_EXTENSIONS: &str = "c cc cpp cu cuh cxx h hpp S so";

/// Whose code a frame is in, from what says most about an allocation to what says least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    User,
    /// An installed package other than PyTorch.
    Library,
    PyTorch,
    /// Python's standard library, or what only starts a program.
    Python,
    Native,
}

/// Its names are fit to print, and shared with other frames.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Frame {
    pub origin: Origin,
    pub file: Arc<str>,
    pub line: u32,
    pub function: Arc<str>,
}

/// The two frames of a stack that say most.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Site {
    /// The innermost frame of the user's code, or else of what is nearest to that.
    pub frame: Frame,
    /// The innermost frame that it called in a library, or else in PyTorch.
    pub inner: Option<Frame>,
}

fn is_among(words: &str, word: &str) -> bool {
    words.split(' ').any(|it| it == word)
}

/// The path within the folder of installed packages.
fn installed(file: &str) -> Option<&str> {
    ["-packages/", "-packages\\"].into_iter().find_map(|end| {
        let (above, path) = file.rsplit_once(end)?;
        (above.ends_with("site") || above.ends_with("dist")).then_some(path)
    })
}

impl Origin {
    pub(super) fn of(file: &str, function: &str) -> Self {
        let parts: Vec<_> = installed(file).unwrap_or(file).split(['/', '\\']).collect();
        let extension = file.rsplit_once('.').map_or("", |(_, extension)| extension);
        let has_pair = |is: fn(&str, &str) -> bool| parts.windows(2).any(|it| is(it[0], it[1]));
        let is_native = matches!(file, "" | "??") || is_among(NATIVE_EXTENSIONS, extension);
        let is_generated = file.starts_with("<eval_with_key>") || file.contains("torchinductor_");
        // These start a worker or an installed command, and so are at the bottom of every stack.
        let is_launcher =
            file == "<string>" || matches!(parts[..], [.., "bin", name] if !name.contains('.'));
        if is_native || function.contains("::") {
            Self::Native
        } else if installed(file).is_some() {
            if parts[0] == "torch" { Self::PyTorch } else { Self::Library }
        } else if is_generated
            || is_among(FILES_OF_PYTORCH, file)
            || has_pair(|a, b| a == "torch" && (b.starts_with('_') || is_among(IN_PYTORCH, b)))
        {
            Self::PyTorch
        } else if is_launcher
            || file.starts_with("<frozen ")
            || has_pair(|a, b| a.starts_with("lib") && b.starts_with("python3"))
        {
            Self::Python
        } else {
            Self::User
        }
    }
}

impl Frame {
    /// Whether it is one of the allocator's own, with which every native stack begins.
    fn is_plumbing(&self) -> bool {
        let words = ["unwind", "Traceback", "gather", "Allocator", "empty", "c10::impl::"];
        self.origin == Origin::Native && words.iter().any(|word| self.function.contains(word))
    }

    /// The lowest says most. A backward pass has only native frames, and one of them names its step.
    pub(super) fn rank(&self) -> (Origin, bool, bool) {
        let is_step = self.origin == Origin::Native && self.function.contains("Backward");
        (self.origin, !is_step, self.is_plumbing())
    }
}

/// The short form: an installed file by its package, and a native function without its parameters.
impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.origin == Origin::Native {
            let function = self.function.replace("(anonymous namespace)::", "");
            let name = function.split(['(', '<']).next().filter(|name| !name.is_empty());
            return f.write_str(name.unwrap_or("native code"));
        }
        let file = installed(&self.file).unwrap_or(&self.file);
        write!(f, "{file}:{} in {}", self.line, self.function)
    }
}
