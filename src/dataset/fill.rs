//! Making a buffer with a source's steps, or adding them to one. Steps are placed before any
//! is written.

use super::placement::{Placement, Survey};
use super::queue::restore_position;
use super::source::Bound;
use super::transfer::Transfer;
use crate::error::bail;
use crate::lane::{Inheritance, Owners, Provenance, SourceFile};
use crate::{Buffer, CreateOptions, Error, Location, Result, host};

/// A source's own lanes are given up if they would take this many times the rows that its steps need.
const MOST_WASTE: usize = 8;
/// Lanes of at most so many rows are always kept, since they can waste little.
const SHORT_LANE: usize = 256;

/// How large a new buffer is.
#[derive(Clone, Copy)]
pub(crate) enum Size<'a> {
    /// As the user created it.
    Fixed(&'a CreateOptions),
    /// With the rows that the newest `steps` need, by default all. The lanes are by default the
    /// source's. So is `max_bytes`, which is then raised if the steps need more.
    ToFit { steps: Option<usize>, lanes: Option<usize>, max_bytes: Option<u64> },
}

/// Makes a buffer at `location` and fills it from a source.
pub(crate) struct NewBuffer<'a> {
    pub transfer: Transfer<'a>,
    pub file: SourceFile,
    pub location: &'a Location,
    pub size: Size<'a>,
}

impl NewBuffer<'_> {
    /// The buffer with its steps. It does not have its name yet.
    pub fn make(self) -> Result<Buffer> {
        let mut failures = 0;
        let (buffer, inheritance) = loop {
            match (self.filled(failures)?, self.size) {
                (Some(filled), _) => break filled,
                (None, Size::ToFit { .. }) => failures += 1,
                (None, Size::Fixed(options)) => bail!(
                    NoSpace,
                    "the steps of {:?} do not all fit in a max_bytes of {}; raise it, or keep only \
                     the newest with `load` and its max_bytes",
                    self.transfer.path,
                    options.max_bytes.unwrap_or(0)
                ),
            }
        };
        let lineage = match self.transfer.source.moment() {
            Some(moment) => moment.restored(inheritance),
            None => buffer.lanes.lineage()?,
        };
        let (source, metadata) = (Some(self.file), self.transfer.source.metadata());
        buffer.lanes.set_provenance(&Provenance { lineage, source, metadata })?;
        Ok(buffer)
    }

    /// None if `max_bytes` leaves out a step that must be kept. That has happened `failures` times.
    fn filled(&self, failures: i32) -> Result<Option<(Buffer, Inheritance)>> {
        let (transfer, source) = (self.transfer, self.transfer.source);
        let (own_lanes, steps) = (source.summary().steps.len(), transfer.steps());
        let (capacity, lanes) = match self.size {
            Size::Fixed(options) => (Some(options.capacity), Some(options.lanes)),
            Size::ToFit { steps, lanes, .. } => (steps, lanes),
        };
        let snapshot = source.snapshot();
        let least = capacity.or(snapshot.map(|it| it.capacity())).unwrap_or(0);
        let keeps_all = capacity.is_none_or(|capacity| capacity >= steps);
        let keeps_lanes = lanes.is_none_or(|lanes| lanes == own_lanes);
        let is_lopsided = |lane_rows: usize| {
            let allowed = (MOST_WASTE * capacity.map_or(steps, |it| it.min(steps))).max(least);
            // A queue's position is kept for each lane.
            source.queue().is_none()
                && lanes.is_none()
                && lane_rows > SHORT_LANE
                && lane_rows * own_lanes > allowed
        };
        let fits = |lane_rows| match self.size {
            Size::Fixed(_) => lane_rows <= least.div_ceil(own_lanes),
            Size::ToFit { .. } => true,
        };

        let may_drop = match self.size {
            Size::Fixed(_) => !keeps_all,
            Size::ToFit { max_bytes, .. } => max_bytes.is_some(),
        };
        let draft = |lanes, lane_rows| self.draft(lanes, lane_rows, least, failures);

        if let Some(snapshot) = snapshot.filter(|it| it.suits(transfer.schema))
            && keeps_all
            && keeps_lanes
            && fits(snapshot.longest_lane())
        {
            let buffer = draft(own_lanes, snapshot.longest_lane())?;
            match snapshot.restore(&buffer.values) {
                Err(Error::NoSpace(_)) if buffer.max_bytes().is_some() && may_drop => {}
                Err(Error::NoSpace(_)) if buffer.max_bytes().is_some() => return Ok(None),
                rows => {
                    let inheritance = Inheritance::SameIds(rows?);
                    restore_position(transfer, &buffer, true)?;
                    return Ok(Some((buffer, inheritance)));
                }
            }
        }
        // Surveying reads every step once more, so a likely size is tried first.
        let likely = transfer.likely_rows();
        if keeps_all && keeps_lanes && fits(likely) && !is_lopsided(likely) {
            let buffer = draft(own_lanes, likely)?;
            transfer.write(&transfer.whole_lanes(), &buffer)?;
            if buffer.len() == steps {
                return self.with_totals(buffer, true).map(Some);
            }
        }
        let survey = transfer.survey()?;
        let placement = match self.size {
            Size::Fixed(options) => {
                let rooms = vec![options.capacity.div_ceil(options.lanes); options.lanes];
                place(transfer, &survey, &rooms, true)?
            }
            Size::ToFit { .. } => {
                let survey = survey.newest(capacity.unwrap_or(steps));
                let kept = keeps_lanes.then(|| survey.keep_lanes());
                kept.filter(|kept| !is_lopsided(kept.longest_lane())).unwrap_or_else(|| {
                    let lanes = lanes.unwrap_or_else(|| survey.even_lanes());
                    survey.spread_evenly(lanes, least.div_ceil(lanes))
                })
            }
        };
        let buffer = draft(placement.rows.len(), placement.longest_lane())?;
        transfer.write(&placement, &buffer)?;
        if let Some(max_bytes) = buffer.max_bytes().filter(|_| buffer.len() < placement.steps()) {
            if !may_drop {
                return Ok(None);
            }
            host::warn(&format!(
                "a max_bytes of {max_bytes} holds only the newest {} of the {steps} steps of {:?}",
                buffer.len(),
                transfer.path
            ))?;
        }
        self.with_totals(buffer, placement.keeps_lanes).map(Some)
    }

    fn draft(
        &self,
        lanes: usize,
        lane_rows: usize,
        least_rows: usize,
        failures: i32,
    ) -> Result<Buffer> {
        let max_bytes = match self.size {
            Size::Fixed(options) => return options.draft(self.location),
            Size::ToFit { max_bytes, .. } => max_bytes,
        };
        let schema = self.transfer.schema;
        let least_lane = if schema.has_episodes() { schema.stack() + 1 } else { 1 };
        let queue = self.transfer.source.queue().map(|queue| queue.unit);
        let least_lane =
            (queue.as_ref()).map_or(least_lane, |it| it.least_rows(least_lane as u64 - 1) as usize);
        let rows = lane_rows.max(least_lane).saturating_mul(lanes).max(least_rows);
        let mut options = Buffer::options(schema, rows).lanes(lanes);
        options.queue = queue.as_ref().map(Into::into);
        options.max_bytes = match (max_bytes, self.transfer.source.bound()) {
            (None, Some(bound)) => Some(carried(bound, options.least_max_bytes()?, failures)),
            _ => max_bytes,
        };
        options.draft(self.location)
    }

    /// Adds to the buffer's totals the steps that a snapshot counted and no longer holds.
    fn with_totals(&self, buffer: Buffer, kept_lanes: bool) -> Result<(Buffer, Inheritance)> {
        let snapshot = self.transfer.source.snapshot();
        snapshot.inspect(|snapshot| snapshot.carry_totals(&buffer.lanes, kept_lanes));
        let inheritance = match snapshot.is_some() && kept_lanes {
            true => Inheritance::SameLanes,
            false => Inheritance::Moved(buffer.lanes.steps_by_lane()),
        };
        restore_position(self.transfer, &buffer, kept_lanes)?;
        Ok((buffer, inheritance))
    }
}

/// The source's own bound if that may hold its steps, and a larger one after each failure.
fn carried(Bound { max_bytes, heap_bytes }: Bound, least: u64, failures: i32) -> u64 {
    if failures == 0 && max_bytes >= least.max(heap_bytes) {
        return max_bytes;
    }
    let heap = heap_bytes.max(max_bytes.saturating_sub(least)).max(4096);
    least.saturating_add((heap as f64 * 1.125 * 1.25_f64.powi(failures)) as u64)
}

/// A temporary buffer with one of the source's episodes, which count from 0, lane after lane.
#[cfg(feature = "cli")]
pub(crate) fn one_episode(transfer: Transfer<'_>, number: usize) -> Result<Buffer> {
    let survey = transfer.survey()?;
    let lanes = survey.episodes.iter().enumerate();
    let mut all = lanes.flat_map(|(lane, own)| own.iter().map(move |episode| (lane, episode)));
    let (path, count) = (transfer.path, all.clone().count());
    let Some((lane, episode)) = all.nth(number) else {
        bail!(NotFound, "{path:?} has no episode {number}: it has {count}, which count from 0")
    };
    let (steps, start) = (episode.steps.clone(), episode.start);
    let rows = steps.len() + transfer.schema.stack();
    let pieces = vec![super::placement::Piece { lane, steps, target: 0, start }];
    let buffer = Buffer::options(transfer.schema, rows).create(Location::Temporary)?;
    transfer.write(&Placement { pieces, rows: vec![rows], keeps_lanes: false }, &buffer)?;
    Ok(buffer)
}

/// Adds every step to the lanes that have no writer, or fails and changes nothing.
pub(crate) fn append(transfer: Transfer<'_>, buffer: &Buffer) -> Result<()> {
    let survey = transfer.survey()?;
    let (mut owners, mut free) = (Owners::default(), 0);
    for lane in buffer.lanes.iter() {
        free += usize::from(!owners.has_writer(lane)?);
    }
    transfer.write_all_or_nothing(buffer, free.max(1), |rooms| {
        place(transfer, &survey, rooms, buffer.is_empty() && free == buffer.lanes())
    })
}

/// Places every step in lanes with so many free rows. Only if these are a whole buffer, and fewer
/// than the steps, are the oldest left out.
fn place(
    transfer: Transfer<'_>,
    survey: &Survey,
    rooms: &[usize],
    is_whole_buffer: bool,
) -> Result<Placement> {
    let (steps, room) = (survey.steps(), rooms.iter().sum::<usize>());
    match survey.fit(rooms) {
        Some(placement) => Ok(placement),
        None if is_whole_buffer && room < steps => Ok(survey.fit_newest(rooms)),
        None => {
            let needed = survey.spread_evenly(rooms.len(), 0).longest_lane() * rooms.len();
            bail!(
                NoSpace,
                "the {steps} steps of {:?} and their episodes' first observations need up to \
                 {needed} rows, and the lanes without a writer have {room} free; raise the \
                 capacity, or write them with `extend`, which overwrites the oldest",
                transfer.path
            )
        }
    }
}
