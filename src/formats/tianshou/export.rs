//! A file for Tianshou's `load_hdf5`, which takes it for the fields of a buffer object.
//!
//! It has the fields of every class that could stand for the buffer, under the names of every
//! version since 0.5: each class ignores those of the others.

use super::pickler::Pickler;
use super::sum_tree::TianshouTree;
use super::{EXPORTED_SIZE, TAG};
use crate::dataset::export::{
    GrowingArray, GrowingArrays, LastObservations, ReadSteps, StepReader, below, info_key,
    refuse_nested, refuse_text_extras, refuse_varying, without,
};
use crate::dataset::{ArraySink, Attr, ranges};
use crate::error::ensure;
use crate::schema::{Role, is_under};
use crate::{Column, DType, Field, Pad, Result, Schema, Value};

/// The exponents, which belong to a sampler here and to the buffer there.
const ALPHA: f64 = 0.6;
const BETA: f64 = 0.4;

/// Writes whole observations or, `as_frames`, Tianshou's layout for Atari: single frames that it
/// stacks itself, and no successors.
pub(crate) fn write(
    steps: &mut StepReader<'_>,
    output: &dyn ArraySink,
    as_frames: bool,
) -> Result<()> {
    refuse_nested(steps.schema(), "tianshou", &["reward"])?;
    let schema = steps.schema();
    let stack = if as_frames { common_stack(schema)? } else { 1 };
    // Tianshou's next `add` would put None in a column of text, and its trainer stops at any None.
    refuse_text_extras(steps, "Tianshou")?;
    refuse_varying(steps, "tianshou", false)?;
    ensure!(
        steps.last_observations() != LastObservations::Some,
        Schema,
        "only some episodes have their last observation, and a tianshou file has all or none; \
         export to d4rl, or leave all out with {}",
        without("next_obs")
    );
    let has_successors = steps.last_observations() == LastObservations::All;
    let (lanes, capacity) = (steps.lanes(), steps.lane_capacity());
    let mut columns = columns(output, steps, as_frames, has_successors)?;
    let mut tree = TianshouTree::new(output, "weight", lanes * capacity)?;
    let mut pickle =
        GrowingArray::new(output, "buffers", &Field::scalar(DType::U8), &[(TAG, "list".into())]);
    let mut pickler = Pickler::new();
    pickler.begin_list();
    let (mut least, mut greatest) = (1.0_f64, 1.0_f64);
    let mut rings = Vec::new();
    for lane in 0..lanes {
        let mut ring = RingState { capacity, size: 0, episode_start: 0, episode_return: 0.0 };
        pickler.begin_object("ReplayBuffer").text("_meta").begin_dict().text("done");
        pickle.append_bytes(&pickler.begin_array(capacity).drain())?;
        steps.each(lane, |mut run| {
            // Tianshou takes a lane's newest step for an end without a flag.
            run.truncate_cuts(false)?;
            run.add_done()?;
            if as_frames {
                keep_newest_frames(&mut run, schema)?;
            }
            ring.follow(&run)?;
            pickle.append_bytes(run.steps.column("done")?.bytes())?;
            let priorities = run.steps.column("priority")?.as_slice::<f32>()?;
            let priorities = priorities.iter().map(|&priority| f64::from(priority));
            priorities.clone().for_each(|it| (least, greatest) = (least.min(it), greatest.max(it)));
            tree.append(priorities.map(|priority| priority.powf(ALPHA)))?;
            columns.append(&run.steps)
        })?;
        let unused = capacity - ring.size;
        columns.append_zeros(unused)?;
        tree.skip_to((lane + 1) * capacity)?;
        pickle.append_zeros(unused)?;
        ring.pickle(pickler.end_array("|b1").end_dict(), stack);
        pickle.append_bytes(&pickler.end_object().drain())?;
        rings.push(ring);
    }
    pickle.append_bytes(&pickler.end_list().stop().drain())?;
    pickle.finish()?;
    columns.finish()?;
    tree.finish()?;
    write_options(output, stack, has_successors)?;
    let eps = f64::from(f32::EPSILON);
    let weights = [("_alpha", ALPHA), ("_beta", BETA), ("_PrioritizedReplayBuffer__eps", eps)];
    for (name, value) in weights.into_iter().chain([("_min_prio", least), ("_max_prio", greatest)])
    {
        output.set("", name, value.into())?;
    }
    write_rings(output, &rings, capacity)
}

fn common_stack(schema: &Schema) -> Result<usize> {
    let is_alike = |field: &Field| {
        (field.stack, field.pad, field.join_axis) == (schema.stack(), Pad::Repeat, None)
    };
    ensure!(
        schema.stack() > 1 && schema.observations().iter().all(|leaf| is_alike(&leaf.field)),
        Schema,
        "\"tianshou-frames\" needs observations that all have one stack, padded by repeating and \
         without a join_axis; export to \"tianshou\""
    );
    Ok(schema.stack())
}

fn keep_newest_frames(run: &mut ReadSteps, schema: &Schema) -> Result<()> {
    for leaf in schema.observations() {
        let stacks = run.steps.column(&leaf.key)?;
        let shape = [&[stacks.rows()], &leaf.field.shape[..]].concat();
        let mut frames = Column::unfilled(leaf.field.dtype, &shape)?;
        for (row, step) in Value::from(run.steps.column("step")?).floats().enumerate() {
            let (older, newest) = stacks.row(row).split_at(stacks.row_bytes() - leaf.width);
            ensure!(
                step > 0.0 || older.chunks(leaf.width.max(1)).all(|frame| frame == newest),
                Schema,
                "an episode begins with several different frames of {:?}, and Tianshou would \
                 repeat the newest; export to \"tianshou\"",
                leaf.key
            );
            frames.row_mut(row).copy_from_slice(newest);
        }
        run.steps.insert(&leaf.key, frames)?;
    }
    Ok(())
}

fn columns<'o>(
    output: &'o dyn ArraySink,
    steps: &StepReader<'_>,
    as_frames: bool,
    has_successors: bool,
) -> Result<GrowingArrays<'o>> {
    let schema = steps.schema();
    output.set("_meta", TAG, "Batch".into())?;
    let mut arrays = GrowingArrays::new(output, &[(TAG, "ndarray".into())]);
    let mut add =
        |key: &str, place: &str, field: &Field| arrays.add(key, &format!("_meta/{place}"), field);
    for leaf in steps.leaves() {
        let (key, mut field) = (&*leaf.key, leaf.field.clone());
        if as_frames {
            field.stack = 1;
        }
        match leaf.role {
            Role::Obs if has_successors => {
                add(key, key, &field)?;
                add(&leaf.next_key(), &format!("obs_next{}", below(key)), &field)
            }
            Role::Obs => add(key, key, &field),
            Role::Action => add(key, &format!("act{}", below(key)), &field),
            Role::Reward => add(key, "rew", &Field::new(field.shape, DType::F64)),
            Role::Extra if is_under(key, "policy") && key != "policy" => add(key, key, &field),
            Role::Extra => add(key, &format!("info/{}", info_key(schema, key)), &field),
        }?;
    }
    for flag in ["terminated", "truncated", "done"] {
        add(flag, flag, &Field::scalar(DType::Bool))?;
    }
    Ok(arrays)
}

/// A lane, whose oldest step is in its first slot.
struct RingState {
    capacity: usize,
    size: usize,
    /// The first slot of the open episode, and its rewards so far.
    episode_start: usize,
    episode_return: f64,
}

impl RingState {
    fn follow(&mut self, run: &ReadSteps) -> Result<()> {
        let rewards = run.steps.column("reward")?;
        let rewards = Value::from(rewards);
        let mut rewards = rewards.floats();
        // Several rewards a step have no one return, and Tianshou adds them to any scalar.
        let is_scalar = rewards.len() == run.steps.len();
        for &done in run.steps.column("done")?.as_slice::<bool>()? {
            self.size += 1;
            self.episode_return += rewards.next().filter(|_| is_scalar).unwrap_or(0.0);
            if done {
                (self.episode_start, self.episode_return) = (self.size, 0.0);
            }
        }
        Ok(())
    }

    fn newest(&self) -> usize {
        self.size.saturating_sub(1)
    }

    fn counts(&self) -> [(&'static str, usize); 6] {
        let (head, start) = (self.size % self.capacity, self.episode_start % self.capacity);
        [
            ("_size", self.size),
            ("_insertion_idx", head),
            ("_index", head),
            ("_ep_start_idx", start),
            ("_ep_idx", start),
            ("_ep_len", self.size - self.episode_start),
        ]
    }

    fn returns(&self) -> [(&'static str, f64); 2] {
        ["_ep_return", "_ep_rew"].map(|name| (name, self.episode_return))
    }

    fn pickle(&self, pickler: &mut Pickler, stack: usize) {
        let sizes = [("maxsize", self.capacity), ("stack_num", stack), ("_sample_avail", 0)];
        for (name, count) in sizes.into_iter().chain(self.counts()) {
            pickler.text(name).count(count);
        }
        for (name, value) in self.returns() {
            pickler.text(name).float(value);
        }
        let newest = (self.newest() as i64).to_le_bytes();
        pickler.text("last_index").begin_array(newest.len()).put(&newest).end_array("<i8");
    }
}

fn write_options(output: &dyn ArraySink, stack: usize, has_successors: bool) -> Result<()> {
    let options: [(&str, Attr, &str, Attr); 5] = [
        ("stack_num", stack.into(), "stack_num", stack.into()),
        ("_save_obs_next", has_successors.into(), "ignore_obs_next", (!has_successors).into()),
        ("_save_only_last_obs", (stack > 1).into(), "save_only_last_obs", (stack > 1).into()),
        ("_sample_avail", false.into(), "sample_avail", false.into()),
        ("_weight_norm", true.into(), "weight_norm", true.into()),
    ];
    options.into_iter().try_for_each(|(field, value, option, given)| {
        output.set("", field, value)?;
        output.set("options", option, given)
    })
}

fn write_rings(output: &dyn ArraySink, rings: &[RingState], capacity: usize) -> Result<()> {
    const AT_ONCE: usize = 1 << 15;
    let (lanes, slots) = (rings.len(), rings.len() * capacity);
    output.set("", "maxsize", slots.into())?;
    output.set("", "buffer_num", lanes.into())?;
    if let [only] = rings {
        output.set("", EXPORTED_SIZE, only.size.into())?;
        only.counts()
            .into_iter()
            .try_for_each(|(name, count)| output.set("", name, count.into()))?;
        only.returns()
            .into_iter()
            .try_for_each(|(name, value)| output.set("", name, value.into()))?;
    }
    let list = |name: &str, length: usize, value: &dyn Fn(usize) -> usize| {
        let mut sink =
            GrowingArray::new(output, name, &Field::scalar(DType::I64), &[(TAG, "ndarray".into())]);
        for part in ranges(0..length, AT_ONCE) {
            sink.append(&part.map(|at| value(at) as i64).collect::<Vec<_>>())?;
        }
        sink.finish()
    };
    list("_offset", lanes, &|lane| lane * capacity)?;
    list("_extend_offset", lanes + 1, &|lane| lane * capacity)?;
    list("_lengths", lanes, &|lane| rings[lane].size)?;
    list("last_index", lanes, &|lane| lane * capacity + rings[lane].newest())?;
    list("_indices", slots, &|slot| slot)
}
