//! What one item of a batch is.

use crate::Pad;

/// Sets an option of a builder.
macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident($value:ident: $type:ty) = $stored:expr;)+) => {$(
        $(#[$doc])*
        #[must_use]
        pub fn $name(mut self, $value: $type) -> Self {
            self.$name = $stored;
            self
        }
    )+};
}

pub(crate) use setters;

pub(super) fn strings(keys: impl IntoIterator<Item = impl Into<String>>) -> Vec<String> {
    keys.into_iter().map(Into::into).collect()
}

/// What one item of a batch is. Each kind converts into this.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Unit {
    /// A step, or the return of a few.
    Transitions(Transitions),
    /// Consecutive steps.
    Sequences(Sequences),
    /// A whole episode.
    Episodes(Episodes),
    /// A step, with some keys taken from the steps around it.
    Windows(Windows),
}

/// Single steps or, with [`n_step`](Self::n_step), discounted sums of a few.
#[derive(Clone, Debug, PartialEq)]
pub struct Transitions {
    pub(crate) n_step: usize,
    pub(crate) gamma: Option<f64>,
    pub(crate) min_step: usize,
    pub(crate) from_last: Vec<String>,
}

impl Default for Transitions {
    fn default() -> Self {
        Self { n_step: 1, gamma: None, min_step: 0, from_last: Vec::new() }
    }
}

impl Transitions {
    /// Single steps, as they were written.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Sums up to `n` rewards, fewer only at an episode's end. `next_obs` and the flags are
        /// the last step's. More than 1 needs [`gamma`](Self::gamma).
        n_step(n: usize) = n;
        /// Discounts rewards, and adds `discount`: γ to the number of steps, or 0 if terminated.
        gamma(gamma: f64) = Some(gamma);
        /// Leaves out the steps of an episode before this one.
        min_step(step: usize) = step;
        /// Takes these extras from the last step, not the first.
        from_last(keys: impl IntoIterator<Item = impl Into<String>>) = strings(keys);
    }
}

/// How a sequence or an episode shows the final observation, in place of `next_obs`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ClosingRows {
    /// As one more row, with `is_last` and `mask` set, id -1 and other fields zero.
    Rlds,
    /// The same, and `reward` and the flags move to the row of the observation they came with.
    Dreamer,
}

/// Consecutive steps, as `[n, T, ...]`, with `mask` and `is_first`. Padding is zero, with id -1.
#[derive(Clone, Debug, PartialEq)]
pub struct Sequences {
    pub(crate) length: usize,
    pub(crate) burn_in: usize,
    pub(crate) stride: usize,
    pub(crate) pad: Option<bool>,
    pub(crate) cross_episodes: bool,
    pub(crate) closing_rows: Option<ClosingRows>,
    pub(crate) first_only: Vec<String>,
    pub(crate) previous: Vec<String>,
    pub(crate) n_step: usize,
    pub(crate) gamma: Option<f64>,
}

impl Sequences {
    /// Sequences of `length` steps that lie in one episode.
    pub fn new(length: usize) -> Self {
        Self {
            length,
            burn_in: 0,
            stride: 1,
            pad: None,
            cross_episodes: false,
            closing_rows: None,
            first_only: Vec::new(),
            previous: Vec::new(),
            n_step: 1,
            gamma: None,
        }
    }

    setters! {
        /// Puts so many earlier steps in front. Those before the reset are padding.
        burn_in(steps: usize) = steps;
        /// Begins only at multiples of `steps`: in the episode or, across episodes, in the lane.
        stride(steps: usize) = steps;
        /// Lets a sequence run past its episode's end. A stride within episodes needs this to be
        /// chosen, since without padding most episodes' last steps are never drawn.
        pad(pad: bool) = Some(pad);
        /// Lets a sequence run on into the lane's next episode.
        cross_episodes(cross: bool) = cross;
        /// Gives an episode's final observation a row of its own.
        closing_rows(style: ClosingRows) = Some(style);
        /// Gives these keys for the first real step alone, as `[n, ...]`.
        first_only(keys: impl IntoIterator<Item = impl Into<String>>) = strings(keys);
        /// Also gives these keys of the step before each row, under `previous/`. They are zero at
        /// an episode's first step.
        previous(keys: impl IntoIterator<Item = impl Into<String>>) = strings(keys);
        /// Makes each step a return of up to `n`, as [`Transitions::n_step`] does. It may reach
        /// past the sequence. More than 1 needs [`gamma`](Self::gamma).
        n_step(n: usize) = n;
        /// Discounts rewards, and adds `discount`. With closing rows, `next_row` says which row of
        /// the sequence, or past its end, has the observation that a step bootstraps from.
        gamma(gamma: f64) = Some(gamma);
    }
}

/// Episodes held from their reset to their end, padded to the longest in the batch, with `mask`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Episodes {
    pub(crate) max_length: Option<usize>,
    pub(crate) closing_rows: Option<ClosingRows>,
}

impl Episodes {
    /// Episodes of any length.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Pads to so many steps, and leaves out longer episodes.
        max_length(steps: usize) = Some(steps);
        /// Gives the final observation a row of its own, which `max_length` does not count.
        closing_rows(style: ClosingRows) = Some(style);
    }
}

/// Single steps, with chosen keys as `[n, offsets, ...]` from the steps before and after them.
///
/// The other keys are the step's own, and there is no `next_obs` unless it is named. `mask/KEY` is
/// false for the offsets that lie outside the episode. An item waits for its later steps while its
/// episode is open, and is not eligible once a step back to its earliest offset is gone.
///
/// ```
/// let chunks = stepring::Windows::new().offsets("obs", [-1, 0]).offsets("action", 0..16);
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Windows {
    pub(crate) offsets: Vec<(String, Vec<i64>)>,
    pub(crate) pad: Option<Pad>,
}

impl Default for Windows {
    fn default() -> Self {
        Self { offsets: Vec::new(), pad: Some(Pad::Repeat) }
    }
}

impl Windows {
    /// With no offsets yet, and padded by repeating.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes a key, or a group of keys, from so many steps after the item's, or before it.
    #[must_use]
    pub fn offsets(mut self, key: impl Into<String>, steps: impl IntoIterator<Item = i64>) -> Self {
        self.offsets.push((key.into(), steps.into_iter().collect()));
        self
    }

    setters! {
        /// What stands outside the episode: its first or last step, or zeros. `None` leaves out the
        /// items that would need either.
        pad(pad: impl Into<Option<Pad>>) = pad.into();
    }

    /// How many steps before and after its own an item reaches.
    pub(super) fn reach(&self) -> (u64, u64) {
        let all = || self.offsets.iter().flat_map(|(_, offsets)| offsets).copied();
        let steps = |offset: i64| offset.unsigned_abs().min(1 << 46);
        (steps(all().fold(0, i64::min)), steps(all().fold(0, i64::max)))
    }
}

/// Lets each kind stand for the enum that has a variant of its name.
macro_rules! variants {
    ($enum:ident: $($kind:ident),+) => {$(
        impl From<$kind> for $enum {
            fn from(kind: $kind) -> Self {
                Self::$kind(kind)
            }
        }
    )+};
}

pub(super) use variants;

variants!(Unit: Transitions, Sequences, Episodes, Windows);
