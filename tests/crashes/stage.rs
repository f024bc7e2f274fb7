//! A folder with a buffer in it, and a board on which the processes keep score.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant, SystemTime};

use memmap2::MmapRaw;
use stepring::{Buffer, CreateOptions, Location, Transitions};

use crate::stamps;

pub const LANES: usize = 2;
/// What takes longer than this counts as a hang, however loaded the machine is.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// A word of the board, which does not depend on the code under test.
#[derive(Clone, Copy)]
pub enum Score {
    Checked,
    /// Numbers given out, to processes and to collectors.
    Serial,
    /// Not 0 once the buffer may have been cleared.
    Cleared,
    /// The ordinal of the newest step that a collector of this lane was told is written.
    Acknowledged(usize),
    /// When the lane's present collector wrote its first step.
    Resumed(usize),
    /// The turns that the process with this serial has finished.
    Turns(u64),
    /// A bit for each of 64 steps of a lane, by their ordinals, that a queue has given out.
    Given(usize, u64),
}

/// Where the buffer keeps its frames.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Storage {
    Columns,
    Heap,
    /// A heap of the least `max_bytes`, which fills before the ring does.
    BoundedHeap,
}

pub struct Stage {
    pub folder: PathBuf,
    pub buffer: Buffer,
    board: MmapRaw,
}

impl Stage {
    /// Those of [`Score::Given`] begin here. The file is sparse, so only those in use take memory.
    const FIRST_GIVEN: usize = 4096;
    const WORDS: usize = 1 << 23;

    pub fn create(folder: &Path, width: usize, lane_rows: usize, storage: Storage) -> Self {
        Self::create_with(folder, width, lane_rows, storage, |options| options)
    }

    pub fn create_queue(folder: &Path, width: usize, lane_rows: usize, storage: Storage) -> Self {
        Self::create_with(folder, width, lane_rows, storage, |it| it.queue(Transitions::new()))
    }

    fn create_with(
        folder: &Path,
        width: usize,
        lane_rows: usize,
        storage: Storage,
        adjust: fn(CreateOptions) -> CreateOptions,
    ) -> Self {
        let schema = stamps::schema(width, storage != Storage::Columns);
        let lane_rows =
            if storage == Storage::BoundedHeap { lane_rows.max(200) } else { lane_rows };
        let mut options = adjust(Buffer::options(&schema, lane_rows * LANES).lanes(LANES));
        if storage == Storage::BoundedHeap {
            let refusal = options.clone().max_bytes(1).create(Location::Temporary).unwrap_err();
            let least =
                refusal.to_string().split([' ', ';']).filter_map(|it| it.parse().ok()).max();
            options = options.max_bytes(least.unwrap());
        }
        options.create(folder.join("buffer")).unwrap();
        File::create(folder.join("board")).unwrap().set_len(8 * Self::WORDS as u64).unwrap();
        Self::open(folder)
    }

    pub fn open(folder: &Path) -> Self {
        let board = File::options().read(true).write(true).open(folder.join("board")).unwrap();
        let buffer = Buffer::attach(folder.join("buffer")).unwrap();
        Self { folder: folder.into(), buffer, board: MmapRaw::map_raw(&board).unwrap() }
    }

    pub fn width(&self) -> usize {
        self.buffer.schema().field("obs").unwrap().shape[0]
    }

    #[allow(unsafe_code, reason = "the standard library has no safe view of shared memory")]
    fn word(&self, score: Score) -> &AtomicU64 {
        let at = match score {
            Score::Checked => 0,
            Score::Serial => 1,
            Score::Cleared => 2,
            Score::Acknowledged(lane) => 8 + 8 * lane,
            Score::Resumed(lane) => 9 + 8 * lane,
            Score::Turns(serial) => 8 * (1 + LANES + serial as usize),
            Score::Given(lane, word) => Self::FIRST_GIVEN + LANES * word as usize + lane,
        };
        assert!(at < Self::WORDS);
        // SAFETY: the word is aligned, lies in the map, and is only ever used as an atomic.
        unsafe { AtomicU64::from_ptr(self.board.as_mut_ptr().cast::<u64>().add(at)) }
    }

    pub fn get(&self, score: Score) -> u64 {
        self.word(score).load(SeqCst)
    }

    pub fn set(&self, score: Score, value: u64) {
        self.word(score).store(value, SeqCst);
    }

    /// Gives the new value.
    pub fn add(&self, score: Score, more: u64) -> u64 {
        self.word(score).fetch_add(more, SeqCst) + more
    }
}

pub fn microseconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros() as u64
}

pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENCE, "a hang, while waiting for {what}");
        std::thread::sleep(Duration::from_micros(200));
    }
}
