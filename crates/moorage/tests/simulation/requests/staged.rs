//! Copies between a piece and the CPU's memory: directly, or staged through pinned blocks.

use super::batches::Members;
use super::{Client, Contents, Piece};
use crate::model::Work;

/// Enough for a pipeline to reuse its blocks. A longer copy would only take time.
const LONGEST: usize = 32 << 10;

impl Client<'_> {
    pub(super) fn upload(&mut self) -> Option<()> {
        let mut target = Members::of(self.pick(|it| it.is_own() && it.span().len <= LONGEST)?);
        self.make_way(&mut target);
        let uploaded = self.upload_to(&mut target.writes[0]);
        self.shelve(target.into_pieces());
        uploaded
    }

    fn upload_to(&mut self, piece: &mut Piece) -> Option<()> {
        let (host, stream, pool, len) =
            (self.host, self.stream(), piece.block.pool, piece.span().len);
        let contents = Contents::random(&mut self.random, len, host.discards(pool));
        let (mut bytes, is_staged) = (vec![0; len], self.random.bool());
        contents.samples.iter().for_each(|&(offset, byte)| bytes[offset] = byte);
        piece.facts().contents = Contents::default();
        let outcome = match is_staged {
            true => host.staging().stage_upload(piece.buffer_mut(), 0, &bytes, &stream),
            false => piece.buffer_mut().upload(0, &bytes, &stream),
        };
        self.judge(&[pool], outcome)?;
        // A staged copy may still be on its way. The next reader shows whether it was waited for.
        assert!(is_staged || piece.earlier(true).is_empty(), "an upload overtook earlier work");
        piece.facts().contents = contents;
        host.model().count(if is_staged { "staged uploads" } else { "direct uploads" });
        Some(())
    }

    pub(super) fn download(&mut self) -> Option<()> {
        let piece = self.pick(|it| it.span().len <= LONGEST)?;
        self.end_loans(&piece.earlier(false));
        let downloaded = self.download_from(&piece);
        self.shelve([piece]);
        downloaded
    }

    fn download_from(&mut self, piece: &Piece) -> Option<()> {
        let (host, stream, earlier) = (self.host, self.stream(), piece.earlier(false));
        let (mut bytes, is_staged) = (vec![0; piece.span().len], self.random.bool());
        let outcome = match is_staged {
            true => host.staging().stage_download(piece.buffer(), 0, &mut bytes, &stream),
            false => piece.buffer().download(0, &mut bytes, &stream),
        };
        self.judge(&[piece.block.pool], outcome)?;
        assert!(earlier.iter().all(Work::is_done), "a download overtook a write");
        let is_right = piece.expected(host).samples.iter().all(|&(at, byte)| bytes[at] == byte);
        assert!(is_right, "a download did not find the last write");
        host.model().count(if is_staged { "staged downloads" } else { "direct downloads" });
        Some(())
    }
}
