//! Compiles the metadata's disk messages and the founding protocol.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=proto");
    let files = protox::compile(["founding.proto", "metadata.proto"], ["proto"])?;
    Ok(tonic_prost_build::configure()
        .btree_map(".")
        .codec_path("crate::codec::CheckedCodec")
        .message_attribute("Grant", "#[derive(PartialOrd, Ord)]")
        .compile_fds(files)?)
}
