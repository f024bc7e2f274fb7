//! What a row holds: fields, their types, and the limits on both.

mod compress;
mod dtype;
mod features;
mod field;
pub(crate) mod limits;
mod picture;
mod stored;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

pub use dtype::{DType, Element};
pub(crate) use features::{QUEUE_FEATURE, check_features};
pub use field::{Codec, Field, Pad};
pub(crate) use picture::Picture;

use crate::Result;
use crate::error::{bail, ensure};

/// Top-level keys that batches add, and so no schema may use.
pub(crate) const BATCH_KEYS: [&str; 13] = [
    "id",
    "lane",
    "episode",
    "step",
    "priority",
    "has_next",
    "mask",
    "is_first",
    "is_last",
    "discount",
    "weight",
    "probability",
    "source",
];

/// Top-level keys that come with every schema that has episodes.
pub(crate) const IMPLIED_KEYS: [&str; 3] = ["next_obs", "terminated", "truncated"];

/// The part that a field plays in a step. All of a table's fields are extras.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    Obs,
    Action,
    Reward,
    Extra,
}

/// A field with its full key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Leaf {
    pub key: Arc<str>,
    pub role: Role,
    pub field: Field,
    /// Bytes of one value or frame; 0 if they vary.
    pub width: usize,
}

impl Leaf {
    /// What a row stores of what was given for it: of a stack the newest frame, and else all.
    #[inline]
    pub fn newest_frame<'a>(&self, given: &'a [u8]) -> &'a [u8] {
        if self.field.stack == 1 { given } else { &given[given.len().saturating_sub(self.width)..] }
    }

    /// The key of an observation's successor.
    pub fn next_key(&self) -> Arc<str> {
        format!("next_{}", self.key).into()
    }
}

/// The fixed layout of a buffer's rows. Nested keys are joined by `/`, as in `obs/pixels`.
///
/// ```
/// use stepring::{DType, Field, Pad, Schema};
///
/// let schema = Schema::new([
///     ("obs/pixels", Field::new([84, 84], DType::U8).stacked(4, Pad::Repeat)),
///     ("action", Field::scalar(DType::I64)),
/// ])?;
/// assert_eq!(schema.field("reward"), Some(&Field::scalar(DType::F32)));
/// # Ok::<(), stepring::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Schema(Arc<Parts>);

#[derive(PartialEq, Eq)]
struct Parts {
    episodic: bool,
    /// By role, then by key: so observations come first, and equal schemas have one layout.
    leaves: Vec<Leaf>,
    positions: HashMap<Arc<str>, usize>,
    observations: usize,
    stack: usize,
    has_mutable: bool,
    has_reward: bool,
}

impl Schema {
    /// A schema with episodes. It needs `obs` and `action`; `reward` is a `float32` unless given,
    /// and any other top-level key is an extra.
    pub fn new<K: AsRef<str>>(fields: impl IntoIterator<Item = (K, Field)>) -> Result<Self> {
        let mut fields: Vec<_> = (fields.into_iter().take(limits::FIELDS + 1))
            .map(|(key, field)| (key.as_ref().to_owned(), field))
            .collect();
        if !fields.iter().any(|(key, _)| top_key(key) == "reward") {
            fields.push(("reward".into(), Field::scalar(DType::F32)));
        }
        Self::exactly(fields)
    }

    /// Like [`new`](Self::new), but it has no reward unless one is given. Batches then lack that
    /// key, and a writer ignores the reward of a [`Step`](crate::Step).
    pub fn exactly<K: AsRef<str>>(fields: impl IntoIterator<Item = (K, Field)>) -> Result<Self> {
        Self::build(true, fields)
    }

    /// Plain rows without episodes: every row added is one step.
    pub fn table<K: AsRef<str>>(fields: impl IntoIterator<Item = (K, Field)>) -> Result<Self> {
        Self::build(false, fields)
    }

    fn build<K: AsRef<str>>(
        episodic: bool,
        fields: impl IntoIterator<Item = (K, Field)>,
    ) -> Result<Self> {
        let mut leaves = (fields.into_iter().take(limits::FIELDS + 1))
            .map(|(key, field)| leaf(episodic, key.as_ref(), field))
            .collect::<Result<Vec<_>>>()?;
        ensure!(
            leaves.len() <= limits::FIELDS,
            Schema,
            "the schema has more than the limit of {} fields; merge some into one array",
            limits::FIELDS
        );
        ensure!(!leaves.is_empty(), Schema, "a table needs at least one field");
        for (role, name) in [(Role::Obs, "obs"), (Role::Action, "action")] {
            ensure!(
                !episodic || leaves.iter().any(|leaf| leaf.role == role),
                Schema,
                "a schema with episodes needs {name:?}; add it, or use a table"
            );
        }
        leaves.sort_by(|a, b| (a.role.cmp(&b.role)).then(a.key.split('/').cmp(b.key.split('/'))));
        for pair in leaves.windows(2) {
            let (outer, inner) = (&pair[0].key, &pair[1].key);
            ensure!(
                !is_under(inner, outer),
                Schema,
                "{inner:?} clashes with {outer:?}; rename one"
            );
        }
        Ok(Self(Arc::new(Parts {
            episodic,
            positions: leaves.iter().map(|leaf| leaf.key.clone()).zip(0..).collect(),
            observations: leaves.iter().filter(|leaf| leaf.role == Role::Obs).count(),
            stack: leaves.iter().map(|leaf| leaf.field.stack).max().unwrap_or(1),
            has_mutable: leaves.iter().any(|leaf| leaf.field.mutable),
            has_reward: leaves.iter().any(|leaf| leaf.role == Role::Reward),
            leaves,
        })))
    }

    /// Whether rows form episodes. A table's do not.
    #[inline]
    pub fn has_episodes(&self) -> bool {
        self.0.episodic
    }

    /// Whether its steps have a reward. A table's rows do not.
    #[inline]
    pub fn has_reward(&self) -> bool {
        self.0.has_reward
    }

    /// Fails if the steps have no reward, which `what` needs.
    pub(crate) fn ensure_reward(&self, what: &str) -> Result<()> {
        ensure!(
            self.has_reward(),
            Schema,
            "{what} needs a reward, and the schema has none; make a buffer whose schema has one. For a \
             file without rewards, keys={{\"reward\": None}} gives rewards of 0"
        );
        Ok(())
    }

    /// Every field with its key: observations, actions, rewards, then extras, each sorted by key.
    pub fn fields(&self) -> impl ExactSizeIterator<Item = (&str, &Field)> {
        self.leaves().iter().map(|leaf| (&*leaf.key, &leaf.field))
    }

    /// The field with this full key.
    pub fn field(&self, key: &str) -> Option<&Field> {
        self.position(key).map(|at| &self.leaves()[at].field)
    }

    pub(crate) fn position(&self, key: &str) -> Option<usize> {
        self.0.positions.get(key).copied()
    }

    #[inline]
    pub(crate) fn leaves(&self) -> &[Leaf] {
        &self.0.leaves
    }

    /// The observations, which are the first leaves.
    #[inline]
    pub(crate) fn observations(&self) -> &[Leaf] {
        &self.0.leaves[..self.0.observations]
    }

    /// The deepest stack; 1 without any.
    #[inline]
    pub(crate) fn stack(&self) -> usize {
        self.0.stack
    }

    pub(crate) fn has_mutable(&self) -> bool {
        self.0.has_mutable
    }

    /// The most bytes that one row takes of the heap; 0 if no field lies there.
    pub(crate) fn heap_bytes_of_a_row(&self) -> usize {
        self.leaves().iter().map(|leaf| leaf.field.most_heap_bytes().next_multiple_of(8)).sum()
    }

    /// The first way in which `other` differs, in words.
    pub(crate) fn difference(&self, other: &Self) -> Option<String> {
        if self.has_episodes() != other.has_episodes() {
            return Some("one has episodes and the other is a table".into());
        }
        let mut keys = self.fields().chain(other.fields()).map(|(key, _)| key);
        let key = keys.find(|key| self.field(key) != other.field(key))?;
        let show = |schema: &Self| schema.field(key).map_or("missing".into(), describe);
        Some(format!("{key:?} is {} in one and {} in the other", show(self), show(other)))
    }
}

impl fmt::Debug for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.fields()).finish()
    }
}

/// A field in a few words, such as `uint8[84, 84] in stacks of 4`.
pub(crate) fn describe(field: &Field) -> String {
    let (dtype, shape) = (field.dtype, &field.shape);
    let mut words = match field.max_length {
        Some(most) if dtype == DType::Str => format!("text of up to {most} bytes"),
        Some(most) if shape.is_empty() => format!("up to {most} of {dtype}"),
        Some(most) => format!("up to {most} of {dtype}{shape:?}"),
        None => format!("{dtype}{shape:?}"),
    };
    if field.stack > 1 {
        let zeros = if field.pad == Pad::Zero { " padded with zeros" } else { "" };
        words += &format!(" in stacks of {}{zeros}", field.stack);
    }
    if let Some(axis) = field.join_axis {
        words += &format!(" joined along axis {axis}");
    }
    match field.compression {
        Some(Codec::Lossless) => words += " (lossless)",
        Some(Codec::Jpeg { quality }) => words += &format!(" (JPEG of quality {quality})"),
        None if field.mutable => words += " (mutable)",
        None => {}
    }
    words
}

/// Whether `key` is `group` or lies inside it.
pub(crate) fn is_under(key: &str, group: &str) -> bool {
    key.strip_prefix(group).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// The part of a key before any `/`.
pub(crate) fn top_key(key: &str) -> &str {
    key.split_once('/').map_or(key, |(top, _)| top)
}

fn leaf(episodic: bool, key: &str, mut field: Field) -> Result<Leaf> {
    validate_key(key)?;
    field.validate(key)?;
    let top = top_key(key);
    if BATCH_KEYS.contains(&top) || (episodic && IMPLIED_KEYS.contains(&top)) {
        bail!(
            Schema,
            "the key {top:?} is one that batches have already; give the field another name"
        );
    }
    let role = match top {
        "obs" if episodic => Role::Obs,
        "action" if episodic => Role::Action,
        "reward" if episodic => Role::Reward,
        _ => Role::Extra,
    };
    ensure!(
        field.stack == 1 || role == Role::Obs,
        Schema,
        "{key:?} has a stack, which only the observations of a schema with episodes may have"
    );
    ensure!(
        !field.mutable || role >= Role::Reward,
        Schema,
        "{key:?} cannot be mutable; only rewards, extras and a table's fields can"
    );
    ensure!(
        role != Role::Reward || field.dtype.is_number(),
        Schema,
        "{key:?} is a reward, so it must be a number, not {}",
        field.dtype
    );
    ensure!(
        role != Role::Reward || !field.is_in_heap(),
        Schema,
        "{key:?} is a reward, so it cannot be compressed or vary in length; make it an extra"
    );
    ensure!(
        role != Role::Reward || field.width() > 0,
        Schema,
        "{key:?} is a reward of shape {:?}, which holds nothing; leave it out",
        field.shape
    );
    if field.stack == 1 {
        (field.pad, field.join_axis) = (Pad::default(), None);
    }
    Ok(Leaf { key: key.into(), role, width: field.width(), field })
}

fn validate_key(key: &str) -> Result<()> {
    for (depth, part) in key.split('/').enumerate() {
        ensure!(
            depth < limits::NESTING,
            Schema,
            "keys under {:?} nest deeper than the limit of {}; flatten them",
            top_key(key),
            limits::NESTING
        );
        ensure!(
            part.len() <= limits::KEY_BYTES,
            Schema,
            "a key of {} bytes is past the limit of {}; shorten it",
            part.len(),
            limits::KEY_BYTES
        );
        // None of these could name a dataset in a snapshot.
        ensure!(
            !matches!(part, "" | "." | "..") && !part.contains('\0'),
            Schema,
            "{part:?} cannot be a key; use one that is not empty, not just dots, and has no NUL"
        );
    }
    Ok(())
}
