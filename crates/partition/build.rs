//! Compiles a partition's disk and peer messages.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=proto");
    let files = protox::compile(["partition.proto"], ["proto"])?;
    Ok(tonic_prost_build::configure()
        .bytes(".")
        .compile_fds(files)?)
}
