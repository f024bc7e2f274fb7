//! What one item of a batch is.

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

/// How a sequence shows an episode's final observation, in place of `next_obs`.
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
    }
}

/// Episodes held from their reset to their end, padded to the longest in the batch, with `mask`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Episodes {
    pub(crate) max_length: Option<usize>,
}

impl Episodes {
    /// Episodes of any length.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Pads to so many steps, and leaves out longer episodes.
        max_length(steps: usize) = Some(steps);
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

variants!(Unit: Transitions, Sequences, Episodes);
