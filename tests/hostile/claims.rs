//! Small files that claim very many steps. Each step takes memory before any is read.

use super::refusal;

#[test]
fn a_value_that_is_repeated_for_each_step_does_not_back_empty_rows() {
    let file = include_bytes!("found/npz/empty-rows-beside-a-scalar");
    assert!(refusal(file).contains("rows are empty"));
}

#[test]
fn padded_episodes_of_empty_rows_are_not_gone_through() {
    assert!(refusal(include_bytes!("found/npz/empty-padded-episodes")).contains("rows are empty"));
}

#[test]
fn the_limit_on_steps_is_for_all_episodes_and_environments_together() {
    let episodes = refusal(include_bytes!("found/importers/steps-of-all-episodes"));
    assert!(episodes.contains("limit of 2000000000 steps"), "{episodes}");
    let environments = refusal(include_bytes!("found/importers/steps-of-all-environments"));
    assert!(environments.contains("limit of 2000000000 steps"), "{environments}");
}
