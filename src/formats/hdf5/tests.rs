use std::path::Path;

use proptest::prelude::*;

use super::*;
use crate::dataset::{ArraySink, Attr, Storage};
use crate::{Column, Error, Value};

const DTYPES: [DType; 7] =
    [DType::Bool, DType::I8, DType::F16, DType::BF16, DType::U32, DType::F64, DType::Bytes(5)];

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn rows_written_in_any_order_come_back(
        dtype in prop::sample::select(&DTYPES[..]),
        rows in 0..60usize,
        split in 0..60usize,
        chunk_bytes in 1..300usize,
        (gzip, grows) in any::<(bool, bool)>(),
    ) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("rows.h5");
        let (split, width) = (split.min(rows), 3 * dtype.size());
        let modulus = if dtype == DType::Bool { 2 } else { 251 };
        let bytes: Vec<_> = (0..rows * width).map(|at| (at * 7 % modulus) as u8).collect();

        let output = Hdf5Sink::create(&path, &path).unwrap();
        let storage = Storage::Chunked { rows: (!grows).then_some(rows), bytes: chunk_bytes, gzip: gzip.then_some(1) };
        let mut writer = output.start("a/b", (dtype, &[3]), storage, &[]).unwrap();
        writer.write(split, &bytes[split * width..]).unwrap();
        writer.write(0, &bytes[..split * width]).unwrap();
        writer.finish().unwrap();
        output.close().unwrap();

        let dataset = open(&path).unwrap().array("a/b").unwrap();
        let expected = Column::new(Value::from_bytes(dtype, &[rows, 3], &bytes).unwrap()).unwrap();
        prop_assert_eq!(dataset.read_all().unwrap(), expected);
        for start in 0..rows.saturating_sub(1) {
            let pair = dataset.read(start..start + 2).unwrap();
            prop_assert_eq!(pair.bytes(), &bytes[start * width..][..2 * width]);
        }
    }
}

#[test]
fn attributes_and_scalars_come_back() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("attrs.h5");
    let values = [Attr::Bool(true), Attr::Int(-3), Attr::Float(0.5), Attr::Text("é".into())];
    let attrs: Vec<_> = ["a", "b", "c", "d"].into_iter().zip(values).collect();
    let output = Hdf5Sink::create(&path, &path).unwrap();
    output.write("x/scalar", 7u16.into(), &attrs).unwrap();
    for (name, value) in &attrs {
        output.set("", name, value.clone()).unwrap();
        output.set("x", name, value.clone()).unwrap();
    }
    output.close().unwrap();

    let root = open(&path).unwrap();
    let dataset = root.array("x/scalar").unwrap();
    assert_eq!(dataset.read_all().unwrap(), Column::new(7u16).unwrap());
    for (name, value) in attrs {
        assert_eq!(root.attr(name).unwrap().as_ref(), Some(&value));
        assert_eq!(root.group("x").unwrap().attr(name).unwrap().as_ref(), Some(&value));
        assert_eq!(dataset.attr(name).unwrap(), Some(value));
    }
    assert_eq!(root.attr("missing").unwrap(), None);
    assert!(!root.has("x/missing").unwrap());
}

#[test]
fn a_full_disk_is_no_space() {
    let full = Path::new("/dev/full");
    let written = Hdf5Sink::create(full, full).and_then(|output| {
        output.write("a", (&vec![1u8; 1 << 20]).into(), &[])?;
        output.close()
    });
    assert!(matches!(written, Err(Error::NoSpace(_))), "{written:?}");
}
