//! The floor for `benches/jpeg.py`: the codec's bare decodes, into one image that stays in the cache.
//!
//! Each line of input names files, separated by tabs. The answer is the seconds that decoding took.

use std::hint::black_box;
use std::time::Instant;

use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // A plain `cargo bench` has nobody to name files.
    if !std::env::args().any(|argument| argument == "--serve") {
        return Ok(());
    }
    for line in std::io::stdin().lines() {
        let files = line?.split('\t').map(std::fs::read).collect::<Result<Vec<_>, _>>()?;
        let mut pixels = JpegDecoder::new(ZCursor::new(&files[0])).decode()?;
        let started = Instant::now();
        for file in &files {
            JpegDecoder::new(ZCursor::new(file)).decode_into(black_box(&mut pixels))?;
        }
        println!("{}", started.elapsed().as_secs_f64());
    }
    Ok(())
}
