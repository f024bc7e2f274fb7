//! The keys that a writer accepts, worked out once from the schema.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::labels::LabelColumns;
use crate::error::bail;
use crate::schema::{Role, is_under};
use crate::{DType, Field, Result, Schema};

/// The argument of a call through which a value comes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Argument {
    NextObs,
    Action,
    Reward,
    Obs,
    Terminated,
    Truncated,
    /// The extras, under their own keys.
    Extras,
    /// A whole row, under the keys of a batch.
    Row,
}

impl Argument {
    const NAMED: [Self; 6] =
        [Self::NextObs, Self::Action, Self::Reward, Self::Obs, Self::Terminated, Self::Truncated];

    /// What the keys of the argument's fields begin with.
    pub fn key(self) -> &'static str {
        ["next_obs", "action", "reward", "obs", "terminated", "truncated", "", ""][self as usize]
    }
}

/// One key that a writer accepts.
pub(super) struct InputField {
    pub key: Arc<str>,
    pub field: Field,
    /// The bytes of one value, or of one frame of a stack.
    pub width: usize,
    pub optional: bool,
}

/// Every key that a writer accepts, each at a fixed position.
///
/// The schema's leaves come first, with `next_obs` in the place of `obs`, because that is the
/// observation that a step's row stores. Then come `obs`, `terminated`, `truncated` and `has_next`.
pub(crate) struct InputFields {
    pub schema: Schema,
    pub(super) all: Vec<InputField>,
    by_key: HashMap<Arc<str>, usize>,
    groups: HashSet<String>,
    /// For each `Argument` that is a single array, the position of its field.
    unnested: [Option<usize>; 8],
    /// The position of the first field of `obs`.
    pub(super) obs: usize,
    /// The position of `terminated`.
    pub(super) terminated: usize,
}

impl InputFields {
    pub fn new(schema: &Schema) -> Self {
        let input_field = |key, field: &Field, optional| InputField {
            key,
            width: field.width(),
            field: field.clone(),
            optional,
        };
        let stored = schema.leaves().iter().map(|leaf| {
            let key = if leaf.role == Role::Obs { leaf.next_key() } else { leaf.key.clone() };
            input_field(key, &leaf.field, leaf.field.mutable && leaf.role == Role::Extra)
        });
        let mut fields: Vec<_> = stored.collect();
        let obs = fields.len();
        fields.extend(
            schema.observations().iter().map(|it| input_field(it.key.clone(), &it.field, false)),
        );
        let terminated = fields.len();
        if schema.has_episodes() {
            let flags = [("terminated", false), ("truncated", false), ("has_next", true)];
            let flag = Field::scalar(DType::Bool);
            fields.extend(flags.map(|(key, optional)| input_field(key.into(), &flag, optional)));
        }
        let by_key: HashMap<_, _> = fields.iter().map(|it| it.key.clone()).zip(0..).collect();
        let groups =
            by_key.keys().flat_map(|key| key.match_indices('/').map(|(at, _)| key[..at].into()));
        let groups = groups.collect();
        let mut unnested = [None; 8];
        for argument in Argument::NAMED {
            unnested[argument as usize] = by_key.get(argument.key()).copied();
        }
        Self { schema: schema.clone(), all: fields, by_key, groups, unnested, obs, terminated }
    }

    /// The position of the argument's field, if the argument is a single array.
    #[inline]
    pub fn unnested(&self, argument: Argument) -> Option<usize> {
        self.unnested[argument as usize]
    }

    /// The field at a position.
    #[inline]
    pub fn field(&self, at: usize) -> &Field {
        &self.all[at].field
    }

    /// Whether `key` names a group of fields rather than one.
    pub fn is_group(&self, key: &str) -> bool {
        !self.groups.is_empty() && self.groups.contains(key)
    }

    /// Whether `key` names a field or a group.
    #[cfg(feature = "python")]
    pub fn has(&self, key: &str) -> bool {
        self.by_key.contains_key(key) || self.is_group(key)
    }

    pub(super) fn is_extra(&self, at: usize) -> bool {
        self.schema.leaves().get(at).is_some_and(|leaf| leaf.role == Role::Extra)
    }

    /// The position of a full key, or `None` for a key that is accepted but not stored.
    pub fn find(&self, argument: Argument, key: &str) -> Result<Option<usize>> {
        let belongs = |at: &usize| argument != Argument::Extras || self.is_extra(*at);
        match self.by_key.get(key).copied().filter(belongs) {
            Some(at) => Ok(Some(at)),
            None if argument == Argument::Row
                && (LabelColumns::takes(key) || key == "has_next") =>
            {
                Ok(None)
            }
            None => {
                let wanted = if self.is_group(key) { key } else { argument.key() };
                let known = (0..self.all.len()).filter(belongs).map(|at| &*self.all[at].key);
                let known: Vec<_> =
                    known.filter(|it| wanted.is_empty() || is_under(it, wanted)).take(24).collect();
                if self.is_group(key) {
                    bail!(Schema, "{key:?} is nested; give a dict with {known:?}");
                }
                bail!(
                    Schema,
                    "the schema has no place for {key:.300?}; leave it out, and give {known:?}"
                )
            }
        }
    }
}
