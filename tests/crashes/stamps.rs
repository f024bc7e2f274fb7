//! Steps that can be checked on their own, because every word follows from one stamp.
//!
//! A stamp is a number that no other episode has, above a byte for the step.

use stepring::{Batch, Codec, DType, Field, Pad, Schema};

const LONGEST_TRAIL: usize = 12;

pub fn schema(width: usize, has_heap: bool) -> Schema {
    let (words, word) = (Field::new([width], DType::U64), Field::scalar(DType::U64));
    let obs = words.clone().stacked(2, Pad::Repeat);
    let trail = has_heap.then(|| ("trail", word.clone().varying(LONGEST_TRAIL)));
    let fields = [
        ("obs", if has_heap { obs.compressed(Codec::Lossless) } else { obs }),
        ("action", word.clone()),
        // How many steps its lane has had, with this one.
        ("ordinal", word.clone()),
        ("latent", words.mutable()),
        ("tag", word.mutable()),
    ];
    Schema::new(fields.into_iter().chain(trail)).unwrap()
}

/// A step's value of varying length.
pub fn trail(stamp: u64) -> Vec<u64> {
    vec![stamp; (stamp as usize * 5 + (stamp >> 8) as usize) % (LONGEST_TRAIL + 1)]
}

pub fn step_of(stamp: u64) -> u64 {
    stamp & 0xff
}

pub fn is_last(stamp: u64) -> bool {
    step_of(stamp) == 1 + (stamp >> 8) * 7 % 9
}

pub fn words<'a>(batch: &'a Batch, key: &str) -> &'a [u64] {
    batch.column(key).unwrap().as_slice().unwrap()
}

pub fn is_all(words: &[u64], stamp: u64) -> bool {
    words.iter().fold(0, |differing, word| differing | (word ^ stamp)) == 0
}

/// Whether `frames` are the stack that ends at `stamp`.
pub fn is_stack(frames: &[u64], stamp: u64) -> bool {
    let (older, newer) = frames.split_at(frames.len() / 2);
    is_all(older, stamp - step_of(stamp).min(1)) && is_all(newer, stamp)
}

/// Checks every word of a batch whose transitions span up to `n_step`. Gives the steps checked.
pub fn check(batch: &Batch, n_step: u64) -> u64 {
    check_steps(batch, n_step, true)
}

/// A file's mutable fields are each whole, but may be of different updates.
pub fn check_saved(steps: &Batch) -> u64 {
    check_steps(steps, 1, false)
}

fn check_steps(batch: &Batch, n_step: u64, is_of_one_update: bool) -> u64 {
    let [obs, next_obs, actions, ordinals, latents, tags] =
        ["obs", "next_obs", "action", "ordinal", "latent", "tag"].map(|key| words(batch, key));
    let rewards = batch.column("reward").unwrap().as_slice::<f32>().unwrap();
    let terminated = batch.column("terminated").unwrap().bytes();
    let (ids, shape) = (batch.ids().unwrap(), batch.column("id").unwrap().shape());
    let (width, length) = (latents.len() / ids.len().max(1), shape.get(1).map_or(1, |&it| it));
    let (trails, mut checked) = (batch.column("trail").ok(), 0);
    for at in (0..ids.len()).filter(|&at| ids[at] >= 0) {
        let stack = 2 * width * at..2 * width * (at + 1);
        let (stamp, last, tag) = (actions[at], next_obs[stack.end - 1], tags[at]);
        let latent = &latents[width * at..][..width];
        let follows = || at % length == 0 || ids[at - 1] < 0 || actions[at - 1] + 1 == stamp;
        let whole = step_of(stamp) > 0
            && ordinals[at] > 0
            && last.wrapping_sub(stamp) < n_step
            && is_stack(&obs[stack.clone()], stamp - 1)
            && is_stack(&next_obs[stack.clone()], last)
            && rewards[at] == (stamp..last + 1).map(step_of).sum::<u64>() as f32
            && (terminated[at] != 0) == is_last(last)
            && [tag, latent[0]].iter().all(|&tag| tag == 0 || tag >> 8 == stamp)
            && is_all(latent, if is_of_one_update { tag } else { latent[0] })
            && trails.is_none_or(|it| it.item::<u64>(at).unwrap().iter().eq(&trail(stamp)))
            && follows();
        assert!(
            whole,
            "step {} is torn: action {stamp:x}, obs {:x?}, next_obs {:x?}, tag {tag:x}, latent {latent:x?}",
            ids[at],
            &obs[stack.clone()],
            &next_obs[stack],
        );
        checked += 1;
    }
    checked
}

/// Checks what `read` gave for one lane, in which no step may be missing. Gives the ordinals.
pub fn check_lane(steps: &Batch) -> &[u64] {
    check(steps, 1);
    let ordinals = words(steps, "ordinal");
    assert!(ordinals.is_sorted_by(|a, b| a + 1 == *b), "steps are missing: {ordinals:?}");
    ordinals
}
