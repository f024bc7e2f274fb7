//! A queue whose consumers are threads.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use stepring::{
    Batch, Buffer, DType, Error, Field, Fifo, Location, Record, Result, Schema, Transitions,
};

const WIDTH: usize = 2048;
const PATIENCE: Duration = Duration::from_secs(60);

fn numbers(batch: &Batch) -> Vec<u64> {
    let rows = batch.column("x").unwrap().as_slice::<u64>().unwrap().chunks(WIDTH);
    rows.inspect(|row| assert_eq!(row[0], row[WIDTH - 1])).map(|row| row[0]).collect()
}

#[test]
fn large_batches_get_their_turn_beside_small_ones() -> Result<()> {
    let schema = Schema::table([("x", Field::new([WIDTH], DType::U64))])?;
    let queue =
        Buffer::options(&schema, 2000).queue(Transitions::new()).create(Location::Temporary)?;
    assert_eq!(queue.queue(), Some(Transitions::new().into()));
    let is_done = AtomicBool::new(false);
    let (written, mut taken) = std::thread::scope(|scope| {
        let producer = scope.spawn(|| {
            let (mut writer, mut written) = (queue.writer(Duration::from_millis(10)).unwrap(), 0);
            while !is_done.load(SeqCst) {
                match writer.add(Record::new().with("x", &[written; WIDTH][..])) {
                    Err(Error::Timeout(_)) => {}
                    added => written += added.map(|_| 1_u64).unwrap(),
                }
            }
            written
        });
        let small = scope.spawn(|| {
            let (mut sampler, mut taken) =
                (queue.sampler().order(Fifo::new()).build().unwrap(), vec![]);
            while !is_done.load(SeqCst) {
                // Slower than the producer, and yet far faster than a large batch.
                std::thread::sleep(Duration::from_micros(200));
                taken.extend(sampler.sample(1).iter().flat_map(numbers));
            }
            taken
        });
        let mut large = queue.sampler().order(Fifo::new()).build().unwrap();
        let batches: Result<Vec<_>> = large.batches(1000, PATIENCE).take(3).collect();
        is_done.store(true, SeqCst);
        let mut taken = small.join().unwrap();
        taken.extend(batches.unwrap().iter().flat_map(numbers));
        (producer.join().unwrap(), taken)
    });
    let rest = queue.sampler().order(Fifo::new().partial(true)).build()?.sample(2000);
    taken.extend(rest.iter().flat_map(numbers));
    taken.sort_unstable();
    assert!(taken.into_iter().eq(0..written));
    Ok(())
}
