//! Loom checks the protocol that ships, and that it breaks when any one ordering is weakened.

mod models;
#[path = "../../src/lane/protocol/mod.rs"]
mod protocol;
mod queue;
mod sync;

use std::fs;
use std::panic::catch_unwind;
use std::path::Path;

use models::{MODELS, WRITER_FIRST};
use sync::{VISITED, WEAKENED};

const SOURCES: [(&str, &str); 4] = [
    ("cells.rs", include_str!("../../src/lane/protocol/cells.rs")),
    ("counters.rs", include_str!("../../src/lane/protocol/counters.rs")),
    ("pins.rs", include_str!("../../src/lane/protocol/pins.rs")),
    ("position.rs", include_str!("../../src/lane/protocol/position.rs")),
];

fn passes(model: fn()) -> bool {
    [false, true].into_iter().all(|writer_first| {
        WRITER_FIRST.set(writer_first);
        catch_unwind(|| loom::model(model)).is_ok()
    })
}

/// The lines of code that name an ordering above `Relaxed`, once for each that they name.
fn lines_with_orderings(source: &str) -> impl Iterator<Item = u32> {
    let code = (1..).zip(source.lines()).filter(|(_, line)| !line.starts_with("use "));
    code.flat_map(|(number, line)| {
        let words = line.split("//").take(1).flat_map(|it| it.split(|c: char| !c.is_alphabetic()));
        words
            .filter(|word| ["Acquire", "Release", "AcqRel", "SeqCst"].contains(word))
            .map(move |_| number)
    })
}

#[test]
fn no_ordering_stands_outside_the_protocol() {
    fn check(folder: &Path) {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            if path.is_file() {
                let source = fs::read_to_string(&path).unwrap();
                assert_eq!(lines_with_orderings(&source).next(), None, "in {path:?}");
            } else if !path.ends_with("protocol") {
                check(&path);
            }
        }
    }
    for folder in ["segment", "lane", "values", "write", "sample"] {
        check(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(folder));
    }
}

#[test]
fn the_protocol_holds_and_needs_every_ordering() {
    let models: Vec<_> = MODELS.into_iter().chain(queue::MODELS).collect();
    let visits = models.iter().map(|&(name, model)| {
        assert!(passes(model), "it is not true that {name}");
        VISITED.take()
    });
    let visits: Vec<_> = visits.collect();
    let sites: std::collections::BTreeSet<_> = visits.iter().flatten().copied().collect();
    let lines: Vec<_> = sites.iter().map(|&(file, line, _)| (file, line)).collect();
    let written = SOURCES
        .iter()
        .flat_map(|&(file, source)| lines_with_orderings(source).map(move |line| (file, line)));
    assert_eq!(lines, written.collect::<Vec<_>>(), "every ordering needs a model that reaches it");

    let mut needless = Vec::new();
    for site @ (file, line, _) in sites {
        WEAKENED.set(Some(site));
        let mut reaching = models.iter().zip(&visits).filter(|(_, visits)| visits.contains(&site));
        let source = SOURCES.iter().find(|source| source.0 == file).unwrap().1;
        let code = source.lines().nth(line as usize - 1).unwrap().trim();
        match reaching.find(|((_, model), _)| !passes(*model)) {
            Some(((name, _), _)) => println!("{file}:{line}, `{code}`, is why {name}"),
            None => needless.push((file, line, code)),
        }
    }
    assert!(needless.is_empty(), "no model fails when these are weakened: {needless:#?}");
}
