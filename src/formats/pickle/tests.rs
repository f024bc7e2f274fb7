use proptest::prelude::*;

use super::*;
use crate::{Column, Error};

/// `{"a": [1, -2], "b": 0.5}` as protocol 2 writes it.
const DICT: &[u8] = b"\x80\x02}q\x00(X\x01\x00\x00\x00aq\x01]q\x02(K\x01J\xfe\xff\xff\xffe\
    X\x01\x00\x00\x00bq\x03G?\xe0\x00\x00\x00\x00\x00\x00u.";

fn parse(mut bytes: &[u8]) -> Result<Pickle<'_>> {
    Pickle::parse(&mut bytes, 1 << 22)
}

#[test]
fn plain_values_are_read() {
    let pickle = parse(DICT).unwrap();
    let column = |key| Column::new(pickle.root().get(key).unwrap().value().unwrap()).unwrap();
    assert_eq!(column("a"), Column::new(&[1i64, -2]).unwrap());
    assert_eq!(column("b"), Column::new(0.5).unwrap());
}

#[test]
fn a_call_is_only_recorded() {
    let pickle = parse(b"\x80\x02cbuiltins\nprint\n\x8c\x02hi\x85R.").unwrap();
    let (name, args) = pickle.root().call().unwrap();
    assert_eq!((name, args.member(0).unwrap().text()), ("print", Some("hi")));
    assert!(pickle.root().value().is_none());
}

#[test]
fn every_cut_is_refused() {
    for end in 0..DICT.len() {
        assert!(matches!(parse(&DICT[..end]), Err(Error::Format(_))), "{end}");
    }
}

#[test]
fn claimed_sizes_allocate_nothing() {
    for bytes in [&b"\x8e\xff\xff\xff\xff\xff\xff\xff\x7f."[..], b"Nr\xff\xff\xff\xff."] {
        assert!(matches!(parse(bytes), Err(Error::Format(_))));
    }
}

#[test]
fn depth_and_cycles_are_harmless_and_length_is_bounded() {
    let deep = [&b"N"[..], &vec![0x85; 1 << 20], b"."].concat();
    assert!(parse(&deep).unwrap().root().value().is_none());
    assert!(matches!(Pickle::parse(&mut &deep[..], 1000), Err(Error::Format(_))));
    let own_state = parse(b"cm\nC\n)R2b.").unwrap();
    assert!(own_state.root().entries().is_none());
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_changed_byte_parses_or_is_a_format_error(at in 0..DICT.len(), byte: u8) {
        let mut bytes = DICT.to_vec();
        bytes[at] = byte;
        match parse(&bytes) {
            Ok(pickle) => _ = pickle.root().get("a").map(Pickled::value),
            Err(error) => prop_assert!(matches!(error, Error::Format(_))),
        }
    }
}
