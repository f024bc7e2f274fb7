//! Pickles that refer very often to one large part. To go through it each time would take hours.

use super::refusal;

const REFERENCES: usize = 50_000;
const LARGE: usize = 8 << 20;

fn text(bytes: &[u8]) -> Vec<u8> {
    [b"X", &(bytes.len() as u32).to_le_bytes()[..], bytes].concat()
}

fn call(function: &str, arguments: &[&[u8]]) -> Vec<u8> {
    [format!("cm\n{function}\n(").as_bytes(), &arguments.concat(), b"tR"].concat()
}

fn counts(counts: &[usize]) -> Vec<u8> {
    let count = |&count: &usize| [b"J", &(count as u32).to_le_bytes()[..]].concat();
    [b"(".to_vec(), counts.iter().flat_map(count).collect(), b"t".to_vec()].concat()
}

fn fortran_array() -> Vec<u8> {
    let (elements, shape) = (text(&vec![0; LARGE]), counts(&[2, LARGE / 2]));
    call("_frombuffer", &[&elements, &text(b"|u1"), &shape, &text(b"F")])
}

/// A tensor of [`LARGE`] bytes, whose storage has `note` among the pickles that come before them.
fn tensor(note: &[u8], shape: &[usize], strides: &[usize]) -> Vec<u8> {
    let storage = [note, b".N.N.(Ncm\nByteStorage\nt.N.", &vec![0; 8 + LARGE]].concat();
    let storage = call("_load_from_bytes", &[&text(&storage)]);
    call("_rebuild_tensor_v2", &[&storage, b"K\0", &counts(shape), &counts(strides)])
}

/// A list that has `part` very many times.
fn repeated(part: &[u8]) -> Vec<u8> {
    [b"(", part, &[b'2'; REFERENCES], b"l"].concat()
}

/// The error for a dict in which `key` has `part` very many times.
fn refusal_of(key: &[u8], part: &[u8]) -> String {
    refusal(&[b"\x80\x04}", &text(key)[..], &repeated(part), b"s."].concat())
}

#[test]
fn what_is_no_value_is_not_copied_first() {
    let long_code = text(&[b"|u", &vec![b'0'; LARGE][..], b"1"].concat());
    for part in [
        [b"(K\x01", &fortran_array()[..], b"l"].concat(),
        tensor(b"N", &[2, LARGE / 2], &[LARGE / 2 + 1, 1]),
        tensor(&text(&vec![b'a'; LARGE]), &[], &[]),
        call("scalar", &[&long_code, &text(b"a")]),
    ] {
        assert!(refusal_of(b"x", &part).contains("values of several shapes"));
    }
}

#[test]
fn a_long_key_is_not_read_for_each_entry() {
    let info = [b"}", &text(&vec![b'/'; LARGE])[..], b"Ns"].concat();
    assert!(refusal_of(b"infos", &info).contains("\"infos/?\""));
}

#[test]
fn entries_without_a_name_count_as_data() {
    let nameless = [b"}(N", &[b'2'; 2 * REFERENCES - 1][..], b"u"].concat();
    assert!(refusal_of(&[b'x'; 255], &nameless).contains("far more data"));
}

#[test]
fn the_environments_of_records_count_as_data() {
    let name = text(&vec![b'a'; LARGE]);
    let record = [b"}", &text(b"meta")[..], b"}", &text(b"env"), &name, b"ss"].concat();
    let records = [b"(", &record[..], &[b'2'; REFERENCES], b"e."].concat();
    let pickle = [call("deque", &[]), records].concat();
    let path = tempfile::NamedTempFile::new().unwrap();
    let file = rust_hdf5::H5File::options().no_locking().create(path.path()).unwrap();
    file.root_group().set_attr_string("HICKLE_VERSION", "5").unwrap();
    file.create_group("data").unwrap();
    let dataset = file.new_dataset::<u8>().shape([pickle.len() as u64]).create("data/data0");
    dataset.unwrap().write_raw(&pickle).unwrap();
    file.close().unwrap();
    assert!(refusal(&std::fs::read(path).unwrap()).contains("far more data"));
}
