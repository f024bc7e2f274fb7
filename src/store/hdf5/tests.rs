use std::path::Path;

use proptest::prelude::*;

use super::*;
use crate::{Column, Error, Value};

const DTYPES: [DType; 6] =
    [DType::Bool, DType::I8, DType::F16, DType::U32, DType::F64, DType::Bytes(5)];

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
        (gzip, checksum, grows) in any::<(bool, bool, bool)>(),
    ) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("rows.h5");
        let (split, width) = (split.min(rows), 3 * dtype.size());
        let modulus = if dtype == DType::Bool { 2 } else { 251 };
        let bytes: Vec<_> = (0..rows * width).map(|at| (at * 7 % modulus) as u8).collect();

        let output = Output::create(&path, &path).unwrap();
        let layout = Layout { chunk_bytes, gzip: gzip.then_some(1), checksum };
        let mut writer = output.rows("a/b", (dtype, &[3]), (!grows).then_some(rows), layout).unwrap();
        writer.write(split, &bytes[split * width..]).unwrap();
        writer.write(0, &bytes[..split * width]).unwrap();
        writer.finish().unwrap();
        output.close().unwrap();

        let dataset = Group::open(&path).unwrap().dataset("a/b").unwrap();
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
    let output = Output::create(&path, &path).unwrap();
    output.write("x/scalar", 7u16, &attrs).unwrap();
    for (name, value) in &attrs {
        output.set("", name, value.clone()).unwrap();
        output.set("x", name, value.clone()).unwrap();
    }
    output.close().unwrap();

    let root = Group::open(&path).unwrap();
    let dataset = root.dataset("x/scalar").unwrap();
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
    let written = Output::create(full, full).and_then(|output| {
        output.write("a", &vec![1u8; 1 << 20], &[])?;
        output.close()
    });
    assert!(matches!(written, Err(Error::NoSpace(_))), "{written:?}");
}
