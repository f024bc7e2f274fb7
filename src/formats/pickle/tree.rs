//! The carrier for pickles. A dict or an object is a group, and so is a list of them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use super::{ColumnBuilder, Pickle, Pickled};
use crate::batch::{Bytes, byte_count, memory};
use crate::dataset::import::spelling;
use crate::dataset::import::values::ColumnData;
use crate::dataset::listing::{Listed, Listing};
use crate::dataset::{ArrayKind, ArraySource, Group, Member};
use crate::error::{bail, ensure};
use crate::schema::limits;
use crate::{Column, DType, Error, Result, Value, host};

/// What a value costs to visit, counted as bytes of an array.
const VISIT_BYTES: usize = 64;
const OBJECTS: &str = "it holds None, Python objects or values of several shapes";

/// The root group of the pickle at `path`.
pub(crate) fn open(path: &Path) -> Result<Group> {
    let failed = |error| Error::io(format!("cannot read {path:?}"), error);
    let mut file = std::fs::File::open(path).map_err(failed)?;
    let size = file.metadata().map_err(failed)?.len();
    let mut bytes = memory::zeros(size as usize)?;
    for piece in bytes.chunks_mut(crate::dataset::READ_BYTES) {
        host::check()?;
        std::io::Read::read_exact(&mut file, piece).map_err(failed)?;
    }
    match member(bytes, size, path, "")? {
        Listed::Group(root) => Ok(root),
        _ => bail!(
            Format,
            "{path:?} is not an HDF5 file but a Python pickle, and has no dict or object that holds \
             arrays; open it with its own library, and load a mapping of its arrays"
        ),
    }
}

/// What the pickle in `bytes` holds. It is the member at `place` of `file`, and takes `size` of that.
pub(crate) fn member(bytes: Vec<u8>, size: u64, file: &Path, place: &str) -> Result<Listed> {
    let (whole, listing) = (Rc::new(bytes), Listing::new(file, size.max(1 << 20)));
    let label = listing.label(place);
    let pickle = Pickle::parse(&mut &whole[..], whole.len()).map_err(|error| match error {
        Error::Format(_)
            if whole.windows(19).take(1 << 16).any(|it| it == b"joblib.numpy_pickle") =>
        {
            Error::Format(format!("{label} is a file of joblib; load a mapping of its arrays"))
        }
        Error::Format(reason) => Error::Format(format!("{label} is no whole pickle: {reason}")),
        other => other,
    })?;
    let budget = whole.len().saturating_mul(16).max(64 << 20);
    let mut walk = Walk { whole: whole.clone(), listing, label, budget };
    walk.add(pickle.root(), place, 0)?;
    if walk.listing.is_empty() || walk.listing.has("") {
        return Ok(Listed::Nothing);
    }
    Ok(match walk.listing.root().get(place)? {
        Some(Member::Group(group)) => Listed::Group(group),
        Some(Member::Array(array)) => Listed::Array(array.into()),
        Some(Member::Unreadable(reason)) => Listed::Unreadable(reason),
        None => Listed::Nothing,
    })
}

fn unreadable() -> Listed {
    Listed::Unreadable(OBJECTS.into())
}

/// Goes through a pickle. Its values may share their parts, so that a small one stands for any
/// amount of data: hence the budget.
struct Walk {
    whole: Rc<Vec<u8>>,
    listing: Listing,
    label: String,
    budget: usize,
}

impl Walk {
    fn add(&mut self, item: Pickled<'_, '_>, place: &str, depth: usize) -> Result<()> {
        self.spend(VISIT_BYTES + place.len() + item.items().len())?;
        let objects = item.object_array();
        let member = if item.is_none() {
            return Ok(());
        } else if let Some(text) = item.text() {
            self.array(text.into(), place)?
        } else if let Some(value) = item.value() {
            self.array(value, place)?
        } else if depth > limits::NESTING || (item.is_array() && objects.is_none()) {
            unreadable()
        } else if let Some((shape, elements)) = objects {
            let elements: Vec<_> = elements.collect();
            self.spend(elements.len())?;
            match (&shape[..], &elements[..]) {
                ([], &[only]) => return self.add(only, place, depth + 1),
                ([_], _) => return self.add_list(&elements, place, depth),
                _ if elements.iter().all(|it| it.is_empty_dict()) => return Ok(()),
                _ => unreadable(),
            }
        } else if let Some(entries) = item.entries().filter(|_| item.items().len() == 0) {
            for (key, inner) in entries {
                match name_of(key) {
                    Some(name) => self.add(inner, &below(place, &name), depth + 1)?,
                    None => {
                        self.spend(VISIT_BYTES + place.len())?;
                        self.listing.add(&below(place, "?"), unreadable());
                    }
                }
            }
            return Ok(());
        } else if item.call().is_none() || item.items().len() > 0 {
            return self.add_list(&Vec::from_iter(item.items()), place, depth);
        } else {
            unreadable()
        };
        self.listing.add(place, member);
        Ok(())
    }

    /// A list is a column, or has a dict for each episode or, of infos, for each step.
    fn add_list(&mut self, items: &[Pickled<'_, '_>], place: &str, depth: usize) -> Result<()> {
        let is_dict = |it: &Pickled<'_, '_>| !it.is_array() && it.entries().is_some();
        if items.is_empty() {
            return Ok(());
        } else if let Some(texts) = items.iter().map(|it| it.text()).collect::<Option<Vec<_>>>() {
            self.spend(texts.iter().map(|it| it.len()).sum())?;
            self.listing.add(place, Listed::Array(Rc::new(Column::from_items(texts)?)));
            return Ok(());
        } else if !items.iter().all(is_dict) || depth > limits::NESTING {
            return self.add_column(items, place);
        } else if !place.split('/').any(|name| spelling::is_one_of(name, "info")) {
            let numbered = |(at, &item)| self.add(item, &below(place, &format!("{at}")), depth + 1);
            return items.iter().enumerate().try_for_each(numbered);
        }
        let mut columns = BTreeMap::<_, Vec<_>>::new();
        for (key, value) in items.iter().flat_map(|it| it.entries()).flatten() {
            self.spend(VISIT_BYTES)?;
            columns.entry(name_of(key).unwrap_or("?".into())).or_default().push(value);
        }
        for (name, values) in columns {
            match values.len() == items.len() {
                true => self.add_list(&values, &below(place, &name), depth + 1)?,
                false => self.listing.add(&below(place, &name), unreadable()),
            }
        }
        Ok(())
    }

    fn add_column(&mut self, items: &[Pickled<'_, '_>], place: &str) -> Result<()> {
        let (mut column, rows) = (ColumnBuilder::default(), items.len());
        for item in items {
            let value = item.value();
            self.spend(item.items().len() + value.as_ref().map_or(1, |it| it.bytes.len()))?;
            column.measure(value.as_ref());
        }
        self.spend(column.settle(rows, rows))?;
        for (row, item) in items.iter().enumerate() {
            item.value().map_or(Ok(()), |value| column.put(row, rows, value))?;
        }
        let member = match column.finish() {
            ColumnData::Stored(array) => Listed::Array(array.into()),
            ColumnData::Unusable(reason) => Listed::Unreadable(reason),
        };
        self.listing.add(place, member);
        Ok(())
    }

    fn array(&mut self, value: Value<'_>, place: &str) -> Result<Listed> {
        self.spend(value.bytes.len())?;
        let inside = self.whole.as_ptr_range();
        Ok(Listed::Array(match value.bytes {
            Bytes::Borrowed(bytes)
                if value.dtype != DType::Str && inside.contains(&bytes.as_ptr()) =>
            {
                Rc::new(PickledArray {
                    whole: self.whole.clone(),
                    start: bytes.as_ptr().addr() - inside.start.addr(),
                    label: self.listing.label(place),
                    dtype: value.dtype,
                    shape: value.shape.to_vec(),
                })
            }
            _ => Rc::new(Column::new(value)?),
        }))
    }

    fn spend(&mut self, bytes: usize) -> Result<()> {
        ensure!(
            bytes <= self.budget,
            Format,
            "{} stands for far more data than it holds",
            self.label
        );
        let before = self.budget;
        self.budget -= bytes;
        if before >> 20 == self.budget >> 20 { Ok(()) } else { host::check() }
    }
}

fn name_of(key: Pickled<'_, '_>) -> Option<String> {
    // One long text can be the key of very many entries, so it is neither searched nor copied.
    let text = key.text().filter(|it| it.len() <= 2 * limits::KEY_BYTES);
    let name = text.map(|it| it.trim_matches('/').into());
    let name: String = name.or_else(|| key.count().map(|it| it.to_string()))?;
    (1..=limits::KEY_BYTES).contains(&name.len()).then_some(name)
}

fn below(place: &str, name: &str) -> String {
    if place.is_empty() { name.into() } else { format!("{place}/{name}") }
}

/// An array whose elements are left where they lie in the pickle.
struct PickledArray {
    whole: Rc<Vec<u8>>,
    start: usize,
    label: String,
    dtype: DType,
    shape: Vec<usize>,
}

impl PickledArray {
    /// The bytes of some of the parts that are left after so many `axes`.
    fn parts(&self, axes: usize, parts: Range<usize>) -> &[u8] {
        let width = byte_count(self.dtype, self.shape.get(axes..).unwrap_or_default()).unwrap_or(0);
        let bytes = self.start + parts.start * width..self.start + parts.end * width;
        self.whole.get(bytes).unwrap_or_default()
    }
}

impl ArraySource for PickledArray {
    fn label(&self) -> String {
        self.label.clone()
    }

    fn kind(&self) -> ArrayKind {
        ArrayKind::Fixed(self.dtype)
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn read(&self, rows: Range<usize>) -> Result<Column> {
        let mut shape = self.shape.clone();
        shape.iter_mut().take(1).for_each(|first| *first = rows.len());
        Column::new(Value::from_bytes(self.dtype, &shape, self.parts(1, rows))?)
    }

    fn read_across(&self, rows: &[usize], at: usize) -> Result<Column> {
        let mut column = Column::unfilled(self.dtype, &[&[rows.len()], &self.shape[2..]].concat())?;
        for (to, from) in rows.iter().map(|row| row * self.shape[1] + at).enumerate() {
            column.row_mut(to).copy_from_slice(self.parts(2, from..from + 1));
        }
        Ok(column)
    }
}
