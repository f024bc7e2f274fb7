//! Writing an archive. Its arrays grow side by side, so each is spooled and then copied in.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use super::header;
use crate::batch::byte_count;
use crate::dataset::{ArraySink, Attr, Attrs, READ_BYTES, RowSink, RowType, Storage};
use crate::formats::atomic::{cannot_write, folder_of};
use crate::{DType, Result, Value, host};

struct Archive {
    writer: RefCell<ZipWriter<BufWriter<File>>>,
    /// Where the spools are, and what errors call the file.
    folder: PathBuf,
    path: PathBuf,
}

impl Archive {
    fn check<T>(&self, result: io::Result<T>) -> Result<T> {
        result.map_err(|error| cannot_write(&self.path, error))
    }

    fn spool(&self) -> Result<File> {
        self.check(tempfile::tempfile_in(&self.folder))
    }

    fn begin(&self, place: &str, header: &[u8]) -> Result<()> {
        let options = SimpleFileOptions::default().large_file(true);
        let begun = self.writer.borrow_mut().start_file(format!("{place}.npy"), options);
        self.check(begun.map_err(Into::into))?;
        self.append(header)
    }

    fn append(&self, bytes: &[u8]) -> Result<()> {
        self.check(self.writer.borrow_mut().write_all(bytes))
    }
}

/// Texts, each after its length. NumPy pads all to the longest, which is known only at the end.
struct TextSpool {
    file: BufWriter<File>,
    rows: usize,
    characters: usize,
}

pub(crate) struct NpzSink {
    archive: Rc<Archive>,
    texts: RefCell<BTreeMap<String, TextSpool>>,
}

impl NpzSink {
    /// Has `fill` write a new file at `draft`, which errors call `path`.
    pub fn create(
        draft: &Path,
        path: &Path,
        fill: impl FnOnce(&dyn ArraySink) -> Result<()>,
    ) -> Result<()> {
        let file = File::create(draft).map_err(|error| cannot_write(path, error))?;
        let writer = RefCell::new(ZipWriter::new(BufWriter::new(file)));
        let archive = Archive { writer, folder: folder_of(draft).into(), path: path.into() };
        let sink = Self { archive: Rc::new(archive), texts: RefCell::default() };
        fill(&sink)?;
        for (place, spool) in sink.texts.take() {
            sink.copy_texts(&place, spool)?;
        }
        let Some(archive) = Rc::into_inner(sink.archive) else { unreachable!("`fill` has ended") };
        let finished = archive.writer.into_inner().finish().map_err(io::Error::from);
        finished.and_then(|mut file| file.flush()).map_err(|error| cannot_write(path, error))
    }

    fn copy_texts(&self, place: &str, spool: TextSpool) -> Result<()> {
        let (archive, TextSpool { file, rows, characters }) = (&self.archive, spool);
        let mut file = archive.check(file.into_inner().map_err(|error| error.into_error()))?;
        archive.check(file.rewind())?;
        archive.begin(place, &header::write(DType::Str, characters, &[rows]))?;
        let (mut file, mut length) = (BufReader::new(file), [0; 8]);
        for _ in 0..rows {
            host::check()?;
            let mut text = String::new();
            archive.check(file.read_exact(&mut length))?;
            archive
                .check((&mut file).take(u64::from_ne_bytes(length)).read_to_string(&mut text))?;
            let mut codes: Vec<_> = text.chars().map(u32::from).collect();
            codes.resize(characters, 0);
            archive.append(bytemuck::cast_slice(&codes))?;
        }
        Ok(())
    }
}

impl ArraySink for NpzSink {
    /// An archive has no attributes.
    fn set(&self, _place: &str, _name: &str, _value: Attr) -> Result<()> {
        Ok(())
    }

    fn write(&self, place: &str, value: Value<'_>, _attrs: &Attrs) -> Result<()> {
        self.archive.begin(place, &header::write(value.dtype, 0, &value.shape))?;
        self.archive.append(&value.bytes)
    }

    fn start(
        &self,
        place: &str,
        (dtype, row): RowType<'_>,
        _storage: Storage,
        _attrs: &Attrs,
    ) -> Result<Box<dyn RowSink>> {
        let (archive, file) = (self.archive.clone(), self.archive.spool()?);
        let (shape, width) = ([&[0], row].concat(), byte_count(dtype, row).unwrap_or(0));
        Ok(Box::new(RowSpool { archive, file, place: place.into(), dtype, shape, width }))
    }

    fn append_texts(&self, place: &str, texts: &[&str]) -> Result<()> {
        let mut spools = self.texts.borrow_mut();
        let spool = match spools.get_mut(place) {
            Some(spool) => spool,
            None => {
                let file = BufWriter::new(self.archive.spool()?);
                spools.entry(place.into()).or_insert(TextSpool { file, rows: 0, characters: 1 })
            }
        };
        for text in texts {
            let length = (text.len() as u64).to_ne_bytes();
            self.archive.check(spool.file.write_all(&[&length, text.as_bytes()].concat()))?;
            spool.characters = spool.characters.max(text.chars().count());
        }
        spool.rows += texts.len();
        Ok(())
    }
}

struct RowSpool {
    archive: Rc<Archive>,
    file: File,
    place: String,
    dtype: DType,
    shape: Vec<usize>,
    width: usize,
}

impl RowSink for RowSpool {
    fn write(&mut self, start: usize, bytes: &[u8]) -> Result<()> {
        self.shape[0] = self.shape[0].max(start + bytes.len() / self.width.max(1));
        self.archive.check(self.file.write_all_at(bytes, (start * self.width) as u64))
    }

    fn finish(&mut self) -> Result<()> {
        self.archive.begin(&self.place, &header::write(self.dtype, 0, &self.shape))?;
        let mut piece = vec![0; READ_BYTES / 32];
        loop {
            host::check()?;
            match self.archive.check(self.file.read(&mut piece))? {
                0 => return self.archive.check(self.file.set_len(0)),
                count => self.archive.append(&piece[..count])?,
            }
        }
    }
}
