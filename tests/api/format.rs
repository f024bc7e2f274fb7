//! A client that knows only `docs/design.md` reads a live buffer, through the `shared_memory` crate.

use shared_memory::{Shmem, ShmemConf};
use stepring::{Buffer, DType, Field, Record, Result, Schema, Step};

use crate::NOW;

const PAGE: &str = include_str!("../../docs/design.md");

/// The offset that the page gives for a word, in the table under `heading`.
fn offset(heading: &str, word: &str) -> usize {
    let section = PAGE.split("\n### ").find(|it| it.lines().next() == Some(heading)).unwrap();
    let row = section.lines().find(|row| row.contains(&format!("| `{word}` |"))).unwrap();
    row.split('|').nth(1).unwrap().trim().parse().unwrap()
}

/// Where the page says that a region with a fixed place begins.
fn region(name: &str) -> usize {
    let row = PAGE.lines().find(|row| row.starts_with(&format!("| {name} |"))).unwrap();
    row.split('|').nth(2).unwrap().trim().parse().unwrap()
}

struct Client(Shmem);

impl Client {
    #[allow(unsafe_code, reason = "the crate has no safe view")]
    fn bytes(&self, at: usize, len: usize) -> &[u8] {
        // SAFETY: the only writer is this thread, which keeps no result while it writes.
        &(unsafe { self.0.as_slice() })[at..at + len]
    }

    fn word(&self, at: usize) -> usize {
        usize::from_ne_bytes(self.bytes(at, 8).try_into().unwrap())
    }

    fn header(&self, word: &str) -> usize {
        self.word(offset("Header", word))
    }

    fn head(&self, lane: usize, word: &str) -> usize {
        self.word(self.header("heads") + 192 * lane + offset("Head", word))
    }

    fn slot(&self, lane: usize, row: usize) -> usize {
        lane * self.header("lane_slots") + row % self.header("lane_slots")
    }

    /// The value of a field that is one word.
    fn value(&self, key: &str, slot: usize) -> u64 {
        let json = self.bytes(region("Schema"), self.header("schema_bytes"));
        let schema: serde_json::Value = serde_json::from_slice(json).unwrap();
        let at =
            schema["fields"].as_array().unwrap().iter().position(|it| it["key"] == key).unwrap();
        let entry = self.header("field_offsets") + 16 * at;
        let is_mutable = schema["fields"][at]["mutable"] == true;
        let copy = if is_mutable { self.word(self.header("versions") + 8 * slot) & 1 } else { 0 };
        self.word(self.word(entry) + slot * self.word(entry + 8) + 8 * copy) as u64
    }
}

#[test]
fn an_outside_client_reads_what_the_buffer_holds() -> Result<()> {
    let word = Field::scalar(DType::U64);
    let schema =
        Schema::new([("obs", word.clone()), ("action", word.clone()), ("note", word.mutable())])?;
    let name = format!("test-outside-client-{}", std::process::id());
    let buffer = Buffer::options(&schema, 60).lanes(3).create(&name)?;
    let opened = ShmemConf::new().os_id(format!("/stepring.{name}")).open();
    stepring::remove(&name)?;
    let client = Client(opened.expect("STEPRING_DIR is not set"));

    let mut writer = buffer.lane_writer(2, NOW)?;
    buffer.lane_writer(0, NOW)?.add(
        Record::new()
            .with("obs", 0)
            .with("action", 0)
            .with("reward", 0)
            .with("next_obs", 0)
            .with("terminated", true)
            .with("truncated", false),
    )?;
    for at in 0..203_u64 {
        if at % 7 == 0 {
            writer.reset(1000 + at)?;
        }
        let step = Step::new(3 * at, at, 2_f32, at % 7 == 6, false);
        let id = writer.step(step.priority(at).extra("note", at))?;
        if at % 2 == 0 {
            buffer.update(id, Record::new().with("note", 5 * at))?;
        }
    }
    assert_eq!(client.bytes(0, 8), b"stepring");
    assert_eq!((client.header("version"), client.header("file_bytes")), (2, buffer.nbytes()));

    let end = client.head(2, "committed");
    let mut found = Vec::new();
    for row in end - client.header("lane_capacity") + 1..end {
        let slot = client.slot(2, row);
        let flags = client.bytes(client.header("flags") + slot, 1)[0];
        let place = |word| {
            client.word(
                client.header("places")
                    + client.header("place_stride") * slot
                    + offset("Place", word),
            )
        };
        let cell =
            client.word(client.header("priorities") + client.header("priority_stride") * slot);
        assert!(cell >> 32 == row && client.head(2, "reclaimed") < row);
        if flags & 1 != 0 {
            let [next_obs, action, note] =
                ["obs", "action", "note"].map(|key| client.value(key, slot));
            let values = [client.value("obs", client.slot(2, row - 1)), next_obs, action, note];
            let numbers = [row << 2 | 2, place("episode"), place("step") >> 16].map(|it| it as i64);
            found.push((values, numbers, flags & 2 != 0, f32::from_bits(cell as u32)));
        }
    }
    let steps = buffer.read_lane(2)?;
    let expected = (0..steps.len()).map(|at| {
        (
            ["obs", "next_obs", "action", "note"].map(|key| steps.view::<u64>(key).unwrap()[at]),
            ["id", "episode", "step"].map(|key| steps.view::<i64>(key).unwrap()[at]),
            steps.view::<bool>("terminated").unwrap()[at],
            steps.view::<f32>("priority").unwrap()[at],
        )
    });
    assert_eq!((found.len(), &found), (17, &expected.collect()));

    let entries = client.header("ledger_entries");
    let entry = client.header("ledgers") + 32 * (2 * entries + 29 % entries);
    let episode =
        ["end", "number", "length"].map(|it| client.word(entry + offset("Ledger entry", it)));
    assert_eq!(episode, [end, 29, 7]);

    let lease = buffer.sampler().lanes([2]).build()?.lease(1, NOW)?;
    let control = |word| client.word(region("Control") + offset("Control", word));
    assert_eq!((control("pinning"), control("drawn")), (1, 1));
    let (reader, row) = (client.header("readers"), lease.ids()[0] as usize >> 2);
    assert_eq!(client.word(reader + offset("Reader slot", "state")) & 3, 2);
    // The step's observation is in the row before it, and a pin is one more than its row.
    assert_eq!(client.word(reader + 128 + 8 * 2), row);
    Ok(())
}
