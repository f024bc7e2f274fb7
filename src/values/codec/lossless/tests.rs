use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus as Random;

use super::oracle::{CODINGS, any_bytes, decode, round_trip};
use super::{Coding, Encoder};

fn noise(random: &mut Random, len: usize) -> Vec<u8> {
    (0..len).map(|_| random.random()).collect()
}

/// Frames that change in each of the ways that some coding is for.
fn film(random: &mut Random, frame_bytes: usize, frames: usize) -> Vec<Vec<u8>> {
    let mut frame = vec![0_u8; frame_bytes];
    let mut next = || {
        let start = random.random_range(0..frame_bytes);
        let (end, value) = (random.random_range(start..=frame_bytes), random.random());
        match random.random_range(0..10) {
            0 => frame = noise(random, frame_bytes),
            1 => frame.fill(value),
            2 => frame = noise(random, 7).into_iter().cycle().take(frame_bytes).collect(),
            3 => frame
                .iter_mut()
                .zip(noise(random, 5).iter().cycle())
                .for_each(|(byte, by)| *byte ^= by),
            4 => frame[start..end].iter_mut().for_each(|byte| *byte ^= value),
            5 => frame[start..end].fill(value),
            6 => frame[start..end].iter_mut().step_by(6).for_each(|byte| *byte = random.random()),
            7 => frame[start] = value,
            8 => frame[frame_bytes - 1] = value,
            _ => {}
        }
        frame.clone()
    };
    (0..frames).map(|_| next()).collect()
}

fn coded(frames: &[Vec<u8>], longest_group: usize) -> Vec<(Coding, Vec<u8>)> {
    round_trip(frames[0].len(), longest_group, &Vec::from_iter(frames.iter().map(Vec::as_slice)))
}

#[test]
fn frames_of_any_size_come_back_through_every_coding() {
    let (mut random, mut unused) = (Random::seed_from_u64(1), CODINGS.to_vec());
    for frame_bytes in
        (1..=130).chain([255, 256, 257, 511, 512, 513, 2047, 2049, 4095, 4096, 4097, 7056, 33_001])
    {
        let longest_group = [1, 2, 256, 256][random.random_range(0..4)];
        for (used, _) in coded(&film(&mut random, frame_bytes, 40), longest_group) {
            unused.retain(|&coding| coding != used);
        }
    }
    assert_eq!(unused, []);
}

#[test]
fn damaged_bytes_never_panic_and_a_wrong_length_is_refused() {
    let mut random = Random::seed_from_u64(2);
    for frame_bytes in [1, 31, 64, 100, 513, 1500] {
        let keyframe = noise(&mut random, frame_bytes);
        for (coding, whole) in coded(&film(&mut random, frame_bytes, 60), 256) {
            assert_eq!(decode(coding, &whole[..whole.len() - 1], &keyframe), None);
            assert_eq!(decode(coding, &[&whole[..], &[1]].concat(), &keyframe), None);
            for _ in 0..20 {
                let mut damaged = whole.clone();
                damaged[random.random_range(0..whole.len().min(60))] ^=
                    1 << random.random_range(0..8);
                decode(coding, &damaged, &keyframe);
            }
        }
    }
    (0..200).for_each(|len| any_bytes(&noise(&mut random, len)));
}

#[test]
fn a_restart_makes_the_next_frame_a_keyframe() {
    let (mut encoder, frame) = (Encoder::new(1000, 256).unwrap(), [7; 1000]);
    assert_eq!([encoder.encode(&frame).0, encoder.encode(&frame).0], [Coding::Runs, Coding::Patch]);
    encoder.restart();
    assert_eq!(encoder.encode(&frame).0, Coding::Runs);
}

#[test]
fn noise_is_kept_raw() {
    let mut random = Random::seed_from_u64(3);
    let frames: Vec<_> = (0..20).map(|_| noise(&mut random, 2000)).collect();
    assert!(coded(&frames, 256).iter().all(|(coding, _)| *coding == Coding::Raw));
}

#[test]
fn a_change_that_stays_is_not_paid_for_in_every_frame() {
    let mut random = Random::seed_from_u64(4);
    let before = noise(&mut random, 2000);
    let mut frames = vec![[&noise(&mut random, 500), &before[500..]].concat(); 100];
    frames[0] = before;
    let total: usize = coded(&frames, 256).iter().map(|(_, bytes)| bytes.len()).sum();
    assert!(total < 5 * 2000, "{total}");
}
