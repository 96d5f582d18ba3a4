//! The `tunnel` executable. The Python package runs the same library as its console script.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    tunnel_cli::run_and_exit(std::env::args_os().skip(1))
}
