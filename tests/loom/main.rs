//! Loom checks the protocol that ships, and that it breaks when any one ordering is weakened.

mod models;
#[path = "../../src/lane/protocol.rs"]
mod protocol;
mod sync;

use std::panic::catch_unwind;

use models::{MODELS, WRITER_FIRST};
use sync::{VISITED, WEAKENED};

const SOURCE: &str = include_str!("../../src/lane/protocol.rs");

fn passes(model: fn()) -> bool {
    [false, true].into_iter().all(|writer_first| {
        WRITER_FIRST.set(writer_first);
        catch_unwind(|| loom::model(model)).is_ok()
    })
}

/// The lines of code that name an ordering above `Relaxed`, once for each that they name.
fn lines_with_orderings() -> Vec<u32> {
    let code = (1..).zip(SOURCE.lines()).filter(|(_, line)| !line.starts_with("use "));
    code.flat_map(|(number, line)| {
        let words = line.split("//").take(1).flat_map(|it| it.split(|c: char| !c.is_alphabetic()));
        words
            .filter(|word| ["Acquire", "Release", "AcqRel", "SeqCst"].contains(word))
            .map(move |_| number)
    })
    .collect()
}

#[test]
fn the_protocol_holds_and_needs_every_ordering() {
    let visits = MODELS.map(|(name, model)| {
        assert!(passes(model), "it is not true that {name}");
        VISITED.take()
    });
    let sites: std::collections::BTreeSet<_> = visits.iter().flatten().copied().collect();
    let lines: Vec<_> = sites.iter().map(|&(line, _)| line).collect();
    assert_eq!(lines, lines_with_orderings(), "every ordering needs a model that reaches it");

    let mut needless = Vec::new();
    for site @ (line, _) in sites {
        WEAKENED.set(Some(site));
        let mut reaching = MODELS.iter().zip(&visits).filter(|(_, visits)| visits.contains(&site));
        let code = SOURCE.lines().nth(line as usize - 1).unwrap().trim();
        match reaching.find(|((_, model), _)| !passes(*model)) {
            Some(((name, _), _)) => println!("line {line}, `{code}`, is why {name}"),
            None => needless.push((line, code)),
        }
    }
    assert!(needless.is_empty(), "no model fails when these are weakened: {needless:#?}");
}
