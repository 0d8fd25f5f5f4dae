//! The write-ahead journal: one file for the active overlay, and one for the frozen.
//!
//! A commit appends `length:4 checksum:4 changes`. Each checksum continues the one before, and the first
//! starts from the store's id and the generation. So a file is reused without being erased: reading stops
//! at the first commit that is torn, or left over from earlier.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::{BufMut, Bytes};

use super::overlay::{Overlay, Slot};
use super::{failed, open_private};
use crate::codec::{Malformed, PutStrings, Reader};
use crate::store::{Result, StoreError};

const HEAD_SIZE: usize = 8;
const PAGE: usize = 4096;
/// The buffer keeps this much between commits.
const KEPT_CAPACITY: usize = 1 << 20;

pub enum Change<'a> {
    Put(Slot, Bytes),
    Remove(Slot, u32),
    Row(&'a [u8], Option<&'a [u8]>),
}

impl<'a> Change<'a> {
    fn write(&self, out: &mut Vec<u8>) {
        match self {
            Self::Put(slot, record) => {
                out.put_u8(b'P');
                slot.write(out);
                out.put_long(record);
            }
            Self::Remove(slot, size) => {
                out.put_u8(b'R');
                slot.write(out);
                out.put_u32(*size);
            }
            Self::Row(name, value) => {
                out.put_u8(if value.is_some() { b'S' } else { b'D' });
                out.put_long(name);
                value.inspect(|value| out.put_long(value));
            }
        }
    }

    fn read(reader: &mut Reader<'a>) -> std::result::Result<Self, Malformed> {
        Ok(match reader.u8()? {
            b'P' => Self::Put(Slot::read(reader)?, Bytes::copy_from_slice(reader.long()?)),
            b'R' => Self::Remove(Slot::read(reader)?, reader.u32()?),
            b'S' => Self::Row(reader.long()?, Some(reader.long()?)),
            b'D' => Self::Row(reader.long()?, None),
            _ => return Err(Malformed("the journal has an unknown entry")),
        })
    }

    pub fn apply(self, overlay: &mut Overlay) {
        match self {
            Self::Put(slot, record) => overlay.put(slot, record),
            Self::Remove(slot, size) => overlay.remove(slot, size),
            Self::Row(name, value) => overlay.set_row(name, value),
        }
    }
}

/// Both files, locked against other processes.
pub struct Files([(File, PathBuf); 2]);

/// Where the next commit of a generation goes.
#[derive(Clone, Copy)]
struct Tail {
    generation: u64,
    offset: u64,
    checksum: u32,
}

impl Tail {
    fn start(store_id: u64, generation: u64) -> Self {
        Self {
            generation,
            offset: 0,
            checksum: crc32fast::hash(&[store_id, generation].map(u64::to_be_bytes).concat()),
        }
    }

    fn after(self, changes: &[u8]) -> Self {
        let mut hasher = crc32fast::Hasher::new_with_initial(self.checksum);
        hasher.update(changes);
        Self { offset: self.offset + (HEAD_SIZE + changes.len()) as u64, checksum: hasher.finalize(), ..self }
    }
}

impl Files {
    pub fn lock(folder: &Path) -> Result<Self> {
        let open = |name| {
            let path = folder.join(name);
            Ok::<_, StoreError>((open_private(&path)?, path))
        };
        let files = [open("journal.0")?, open("journal.1")?];
        match files[0].0.try_lock() {
            Ok(()) => Ok(Self(files)),
            Err(TryLockError::WouldBlock) => Err(StoreError::InUse(folder.to_owned())),
            Err(TryLockError::Error(error)) => Err(failed(folder)(error)),
        }
    }

    /// A file that did not exist before it was locked, if there is one.
    pub fn missing(&self) -> Option<&Path> {
        let is_empty = |file: &File| file.metadata().is_ok_and(|metadata| metadata.len() == 0);
        self.0.iter().find(|(file, _)| is_empty(file)).map(|(_, path)| path.as_path())
    }

    /// Whether anything was ever committed here.
    pub fn were_used(&self) -> bool {
        let mut head = [0; HEAD_SIZE];
        self.0.iter().any(|(file, _)| file.read_exact_at(&mut head, 0).is_ok() && head != [0; HEAD_SIZE])
    }

    /// Writes the files out in advance: overwriting syncs faster than growing, and works on a full disk.
    pub fn reserve(&self, overlay_size: usize) -> Result<()> {
        for (file, path) in &self.0 {
            let fill = || {
                let offsets = (file.metadata()?.len()..reserved(overlay_size)).step_by(PAGE);
                offsets.into_iter().try_for_each(|offset| file.write_all_at(&[0; PAGE], offset))?;
                file.sync_all()
            };
            fill().map_err(failed(path))?;
        }
        Ok(())
    }

    /// Rebuilds the frozen and the active overlay, which follow the generation `checkpointed`.
    pub fn replay(
        self,
        store_id: u64,
        checkpointed: u64,
        overlay_size: usize,
    ) -> Result<(Journal, Option<Overlay>, Overlay)> {
        let older = self.read(Tail::start(store_id, checkpointed + 1))?;
        let newer = self.read(Tail::start(store_id, checkpointed + 2))?;
        let (frozen, (active, tail)) = if newer.1.offset > 0 { (Some(older.0), newer) } else { (None, older) };
        // What a killed process wrote may not have reached the disk, and is about to be built on.
        let (file, path) = self.of(tail.generation);
        file.sync_data().map_err(failed(path))?;
        let journal =
            Journal { files: self, store_id, tail, buffer: vec![0; HEAD_SIZE], reserved: reserved(overlay_size) };
        Ok((journal, frozen, active))
    }

    fn of(&self, generation: u64) -> &(File, PathBuf) {
        &self.0[(generation % 2) as usize]
    }

    fn read(&self, mut tail: Tail) -> Result<(Overlay, Tail)> {
        let (file, path) = self.of(tail.generation);
        let size = file.metadata().map_err(failed(path))?.len();
        let (mut overlay, mut changes) = (Overlay::new(tail.generation), Vec::new());
        while tail.offset + HEAD_SIZE as u64 <= size {
            let (mut head, start) = ([0; HEAD_SIZE], tail.offset + HEAD_SIZE as u64);
            file.read_exact_at(&mut head, tail.offset).map_err(failed(path))?;
            let mut head = Reader(&head);
            let (length, checksum) = (head.u32()?, head.u32()?);
            if length == 0 || start + u64::from(length) > size {
                break;
            }
            changes.resize(length as usize, 0);
            file.read_exact_at(&mut changes, start).map_err(failed(path))?;
            let next = tail.after(&changes);
            if next.checksum != checksum {
                break;
            }
            let mut reader = Reader(&changes);
            while !reader.is_empty() {
                Change::read(&mut reader)?.apply(&mut overlay);
            }
            tail = next;
        }
        Ok((overlay, tail))
    }
}

/// Room beyond a full overlay, for releases to be recorded while intake waits.
fn reserved(overlay_size: usize) -> u64 {
    (overlay_size + overlay_size / 2) as u64
}

pub struct Journal {
    files: Files,
    store_id: u64,
    tail: Tail,
    /// Room for a head, and the changes since the last commit.
    buffer: Vec<u8>,
    reserved: u64,
}

impl Journal {
    pub fn append(&mut self, change: &Change<'_>) {
        change.write(&mut self.buffer);
    }

    pub fn has_uncommitted(&self) -> bool {
        self.buffer.len() > HEAD_SIZE
    }

    /// The size of the active generation.
    pub fn size(&self) -> usize {
        self.tail.offset as usize + self.buffer.len()
    }

    /// After a failure the next call writes everything again, since a failed sync may have dropped it.
    pub fn commit(&mut self) -> io::Result<()> {
        if !self.has_uncommitted() {
            return Ok(());
        }
        let (mut head, changes) = self.buffer.split_at_mut(HEAD_SIZE);
        let next = self.tail.after(changes);
        head.put_u32(u32::try_from(changes.len()).map_err(io::Error::other)?);
        head.put_u32(next.checksum);
        let (file, _) = self.files.of(next.generation);
        file.write_all_at(&self.buffer, self.tail.offset)?;
        file.sync_data()?;
        self.tail = next;
        self.buffer.truncate(HEAD_SIZE);
        self.buffer.shrink_to(KEPT_CAPACITY);
        Ok(())
    }

    /// Begins the next generation, over the one before this, which must be checkpointed. Returns its number.
    pub fn rotate(&mut self) -> u64 {
        self.tail = Tail::start(self.store_id, self.tail.generation + 1);
        let (file, _) = self.files.of(self.tail.generation);
        // Gives back what a huge message took. Failing to costs only space.
        if file.metadata().is_ok_and(|metadata| metadata.len() > 4 * self.reserved) {
            let _ = file.set_len(self.reserved);
        }
        self.tail.generation
    }
}
