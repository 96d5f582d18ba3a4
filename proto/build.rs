//! Generates the gRPC code with protox, so that no `protoc` is needed.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=tunnel.proto");
    let descriptor_set = protox::compile(["tunnel.proto"], ["."])?;
    let descriptor_path = PathBuf::from(env::var("OUT_DIR")?).join("tunnel.bin");
    fs::write(descriptor_path, descriptor_set.encode_to_vec())?;
    tonic_prost_build::configure()
        .bytes(".")
        .build_transport(false)
        .compile_fds(descriptor_set)?;
    Ok(())
}
