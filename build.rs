//! Stops a build for another system with one sentence, before the compiler has hundreds to say.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system != "linux") {
        println!(
            "cargo::error=stepring runs on Linux only, so build it in a Linux container or WSL 2."
        );
    }
}
