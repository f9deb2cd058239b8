//! Compiles the coordinator's disk and peer messages.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=proto");
    let files = protox::compile(["coordinator.proto"], ["proto"])?;
    Ok(tonic_prost_build::configure()
        .bytes(".")
        .btree_map(".")
        .message_attribute(
            ".millrace.coordinator.Partition",
            "#[derive(PartialOrd, Ord)]",
        )
        .compile_fds(files)?)
}
