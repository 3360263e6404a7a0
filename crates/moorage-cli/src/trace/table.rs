//! The two CSV formats: Moorage's own, and the log of RMM's logging adaptor.

use anyhow::{Context, Result, bail, ensure};
use csv::{ByteRecord, Reader, ReaderBuilder};

use super::Trace;
use super::builder::{Builder, Keys};
use super::text::quoted;

/// How far down a header may be, below titles and empty lines.
const HEADER_LINES: usize = 1000;
const LONGEST_HEADER: usize = 64 << 10;

struct Dialect {
    format: &'static str,
    keys: Keys,
    /// The columns of the operation, the key and the size.
    columns: [&'static str; 3],
}

const DIALECTS: [Dialect; 2] = [
    Dialect { format: "Moorage CSV", keys: Keys::Ids, columns: ["op", "id", "size"] },
    Dialect { format: "RMM log", keys: Keys::Addresses, columns: ["action", "pointer", "size"] },
];

struct Header {
    dialect: &'static Dialect,
    delimiter: u8,
    places: [usize; 3],
    stream: Option<usize>,
    width: usize,
}

fn reader(text: &[u8], delimiter: u8) -> Reader<&[u8]> {
    ReaderBuilder::new().has_headers(false).flexible(true).delimiter(delimiter).from_reader(text)
}

/// A cell without its padding. The CSV reader leaves the quotes of one that starts with a space.
fn tidy(cell: &[u8]) -> &[u8] {
    match cell.trim_ascii() {
        [b'"', inner @ .., b'"'] => inner.trim_ascii(),
        bare => bare,
    }
}

pub(super) fn parse(text: &[u8]) -> Result<Trace> {
    ensure!(!text.trim_ascii().is_empty(), "it is empty");
    let mut body = text;
    for (index, line) in text.split_inclusive(|&byte| byte == b'\n').take(HEADER_LINES).enumerate()
    {
        body = &body[line.len()..];
        if let Some(header) = Header::detect(line).with_context(|| format!("line {}", index + 1))? {
            return header.read_rows(body, index + 1);
        }
    }
    let first = text.trim_ascii().split(|&byte| byte == b'\n').next().unwrap_or_default();
    bail!(
        "no line has the columns op, id and size, or RMM's Action, Pointer and Size, and it is no \
         PyTorch snapshot or profile; line 1 is {}",
        quoted(first)
    )
}

impl Header {
    fn detect(line: &[u8]) -> Result<Option<Self>> {
        // Making a reader is slow, so most titles and delimiters are ruled out first.
        let has = |name: &str| {
            line.windows(name.len()).any(|it| it.eq_ignore_ascii_case(name.as_bytes()))
        };
        if line.len() > LONGEST_HEADER || !DIALECTS.iter().any(|it| it.columns.into_iter().all(has))
        {
            return Ok(None);
        }
        for delimiter in [b',', b';', b'\t'].into_iter().filter(|it| line.contains(it)) {
            let Some(Ok(cells)) = reader(line, delimiter).into_byte_records().next() else {
                continue;
            };
            let places_of = |name: &str| -> Vec<usize> {
                let is_named =
                    |&place: &usize| tidy(&cells[place]).eq_ignore_ascii_case(name.as_bytes());
                (0..cells.len()).filter(is_named).collect()
            };
            let fits = |it: &&Dialect| it.columns.iter().all(|name| !places_of(name).is_empty());
            let Some(dialect) = DIALECTS.iter().find(fits) else { continue };
            for name in dialect.columns.into_iter().chain(["stream"]) {
                ensure!(places_of(name).len() <= 1, "two columns are named {name}");
            }
            let places = dialect.columns.map(|name| places_of(name)[0]);
            let stream = places_of("stream").pop();
            return Ok(Some(Self { dialect, delimiter, places, stream, width: cells.len() }));
        }
        Ok(None)
    }

    fn read_rows(&self, body: &[u8], header_line: usize) -> Result<Trace> {
        let mut builder = Builder::new(self.dialect.format, self.dialect.keys);
        let (mut rows, mut row) = (reader(body, self.delimiter), ByteRecord::new());
        while rows.read_byte_record(&mut row)? {
            let span =
                row.position().map_or(0, |it| it.byte() as usize)..rows.position().byte() as usize;
            let line = || {
                // A row's position is before the empty lines that the reader skipped.
                let blank = body[span.start..].iter().take_while(|&&byte| byte == b'\n').count();
                let above = body[..span.start].iter().filter(|&&byte| byte == b'\n').count();
                header_line + above + blank + 1
            };
            let raw = body[span.clone()].trim_ascii_start();
            let is_unended = span.end == body.len() && !raw.is_empty() && !raw.contains(&b'\n');
            let is_cut = is_unended && self.lacks_its_end(&row, &builder);
            // A person may leave out the last cells of a Moorage CSV, and RMM never does.
            let is_read = match self.dialect.keys {
                Keys::Addresses if is_cut => Ok(false),
                _ => self.read_row(&row, raw, &mut builder).map(|()| true),
            };
            match is_read {
                Err(cause) if !is_cut => return Err(cause.context(format!("line {}", line()))),
                Ok(true) => {}
                _ => builder.trace.dropped_line = Some(line()),
            }
        }
        Ok(builder.finish())
    }

    /// Whether a last row that has no newline was cut, as when its writer was killed. An editor may
    /// leave out just the newline.
    fn lacks_its_end(&self, row: &ByteRecord, builder: &Builder) -> bool {
        // A file can end in zeros where its last write was lost.
        let is_blank = |cell: &[u8]| tidy(cell).iter().all(|&byte| byte == 0);
        let cell = |place: usize| row.get(place).filter(|cell| !is_blank(cell)).map(tidy);
        let [Some(_), Some(key), Some(size)] = self.places.map(cell) else {
            return !row.iter().all(|cell| tidy(cell).is_empty());
        };
        let Some(stream) = self.stream.map(cell) else { return false };
        if self.dialect.keys == Keys::Ids {
            let whole =
                integer("id", key).ok().and_then(|id| builder.size_of(id)).map(|it| it.to_string());
            return stream.is_none()
                && whole
                    .is_some_and(|it| it.len() > size.len() && it.as_bytes().starts_with(size));
        }
        let Some(Ok(stream)) = stream.map(|it| pointer("stream", it)) else { return true };
        let begins = |known: i128| (1..16).any(|digits| known >> (4 * digits) == stream);
        stream != 0 && builder.streams().all(|it| it != stream) && builder.streams().any(begins)
    }

    fn read_row(&self, row: &ByteRecord, raw: &[u8], builder: &mut Builder) -> Result<()> {
        if row.iter().all(|cell| tidy(cell).is_empty()) {
            return Ok(());
        }
        // An open quote would swallow every later row into one cell.
        let quotes = || raw.iter().filter(|&&byte| byte == b'"').count();
        ensure!(!row.as_slice().contains(&b'\n') || quotes() % 2 == 0, "a quote is never closed");
        if row.iter().skip(self.width).any(|cell| !tidy(cell).is_empty()) {
            bail!("it has {} cells, and the header {}", row.len(), self.width);
        }
        let cell = |place: usize| tidy(row.get(place).unwrap_or_default());
        let ([op, key, size], stream) = (self.places.map(cell), self.stream.map_or(&[][..], cell));
        let is = |word: &str| op.eq_ignore_ascii_case(word.as_bytes());
        let (is_alloc, key, stream) = match self.dialect.keys {
            Keys::Ids => {
                ensure!(is("alloc") || is("free"), "the op {} is not alloc or free", quoted(op));
                let stream = if stream.is_empty() { 0 } else { integer("stream", stream)? };
                (is("alloc"), integer("id", key)?, stream)
            }
            Keys::Addresses if is("allocate failure") => {
                return byte_count(size).map(|size| _ = builder.oom(size));
            }
            Keys::Addresses => {
                let known = is("allocate") || is("free") || is("deallocate");
                ensure!(known, "the action {} is not allocate or free", quoted(op));
                let stream = if stream.is_empty() { 0 } else { pointer("stream", stream)? };
                match pointer("pointer", key)? {
                    0 => return Ok(()),
                    address => (is("allocate"), address, stream),
                }
            }
        };
        match is_alloc {
            true => builder.alloc(key, byte_count(size)?, stream, None),
            false if size.is_empty() => builder.free(key, None, stream),
            false => builder.free(key, Some(byte_count(size)?), stream),
        }
    }
}

fn integer(column: &str, cell: &[u8]) -> Result<i128> {
    ensure!(!cell.is_empty(), "the {column} is missing");
    // Data frames write `5.0`. Three zeros could be a separator of thousands, and are refused.
    let digits = cell.strip_suffix(b".0").or(cell.strip_suffix(b".00")).unwrap_or(cell);
    let parsed = str::from_utf8(digits).ok().and_then(|text| text.parse().ok());
    parsed.with_context(|| {
        format!("the {column} {} is not a whole number in plain digits", quoted(cell))
    })
}

fn byte_count(cell: &[u8]) -> Result<u64> {
    let size = integer("size", cell)?;
    size.try_into().ok().with_context(|| format!("the size {size} is negative or too large"))
}

fn pointer(column: &str, cell: &[u8]) -> Result<i128> {
    let digits = match cell {
        b"(nil)" => b"0",
        [b'0', b'x' | b'X', digits @ ..] | digits => digits,
    };
    let parsed = str::from_utf8(digits).ok().and_then(|text| u64::from_str_radix(text, 16).ok());
    parsed
        .map(i128::from)
        .with_context(|| format!("the {column} {} is not hexadecimal", quoted(cell)))
}
