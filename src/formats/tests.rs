//! The formats work through a carrier that is no file at all.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::rc::Rc;

use super::{d4rl, import};
use crate::dataset::export::StepReader;
use crate::dataset::{self, *};
use crate::{Buffer, Column, Location, Result, Value};

/// Arrays by their paths.
#[derive(Clone, Debug, Default, PartialEq)]
struct InMemory(RefCell<BTreeMap<String, Column>>);

impl GroupSource for InMemory {
    fn label(&self) -> String {
        "the mapping".into()
    }

    fn file_bytes(&self) -> u64 {
        1 << 20
    }

    fn try_names(&self) -> Result<Readable<Vec<String>>> {
        let top = |path: &String| crate::schema::top_key(path).into();
        Ok(Ok(Vec::from_iter(self.0.borrow().keys().map(top).collect::<BTreeSet<_>>())))
    }

    fn get(&self, path: &str) -> Result<Option<Member>> {
        let (all, prefix) = (self.0.borrow(), path.to_owned() + &"/"[..path.len().min(1)]);
        let below = all
            .iter()
            .filter_map(|(own, it)| Some((own.strip_prefix(&prefix)?.into(), it.clone())));
        let below: BTreeMap<_, _> = below.collect();
        let group = (!below.is_empty()).then(|| Member::Group(Rc::new(Self(below.into()))));
        Ok(group.or_else(|| Some(Member::Array(Box::new(all.get(path)?.clone())))))
    }
}

impl ArraySink for InMemory {
    fn set(&self, _: &str, _: &str, _: Attr) -> Result<()> {
        unreachable!("a D4RL file has no attributes")
    }

    fn write(&self, place: &str, value: Value<'_>, _: &Attrs) -> Result<()> {
        self.0.borrow_mut().insert(place.into(), Column::new(value)?);
        Ok(())
    }

    fn start(&self, _: &str, _: RowType<'_>, _: Storage, _: &Attrs) -> Result<Box<dyn RowSink>> {
        unreachable!("small arrays are written whole")
    }
}

fn tree(arrays: &[(&str, Value<'_>)]) -> InMemory {
    let columns = arrays.iter().map(|(at, it)| (at.to_string(), Column::new(it.clone()).unwrap()));
    InMemory(RefCell::new(columns.collect()))
}

#[test]
fn episodes_in_memory_are_imported_and_exported() -> Result<()> {
    let episodes = tree(&[
        ("run_10/States/x", (&[5_i32, 6]).into()),
        ("run_10/a", (&[2_u8]).into()),
        ("run_10/r", (&[3.0_f32]).into()),
        ("run_2/States/x", (&[0_i32, 1, 2]).into()),
        ("run_2/a", (&[0_u8, 1]).into()),
        ("run_2/r", (&[1.0_f32, 2.0]).into()),
        ("run_2/done", (&[false, true]).into()),
    ]);
    let source = &*import::open(&(Rc::new(episodes) as _), &Default::default())?;
    let (path, schema) = (Path::new("memory"), &source.summary().schema);
    let buffer = Buffer::options(schema, 8).create(Location::Temporary)?;
    dataset::fill::append(dataset::Transfer { source, path, schema }, &buffer)?;

    let exported = InMemory::default();
    d4rl::write(&mut StepReader::new(&buffer, &[], String::new())?, &exported, "d4rl")?;
    let expected = tree(&[
        ("observations/x", (&[0_i32, 1, 5]).into()),
        ("next_observations/x", (&[1_i32, 2, 6]).into()),
        ("actions", (&[0_u8, 1, 2]).into()),
        ("rewards", (&[1.0_f32, 2.0, 3.0]).into()),
        ("terminals", (&[false, true, false]).into()),
        ("timeouts", (&[false; 3]).into()),
    ]);
    assert_eq!(exported, expected);
    Ok(())
}
