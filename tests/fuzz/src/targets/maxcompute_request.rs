//! Fuzzes the parsers of a MaxCompute request's path, query, `Authorization` header and XML body.

/// Panics if a parser panics, or if a parsed value does not round-trip.
pub fn check_input(input: &[u8]) {
    tunnel_server::maxcompute::parse_request(input);
}

/// Returns the seed corpus.
pub fn generate_seeds() -> Vec<Vec<u8>> {
    let seeds = [
        "/api/projects/p/tables/t?partition=a='1'",
        "/projects/p/schemas/s/tables/t?data&downloadid=1&rowrange=(0,9)&columns=a%2Cb",
        "ODPS id:c2ln",
        "ODPS id/20270101/cn/odps/aliyun_v4_request:c2ln",
        "<Instance><Job><Tasks><SQL><Name>a</Name><Query>DROP TABLE t;</Query></SQL></Tasks></Job></Instance>",
    ];
    seeds.map(Vec::from).into()
}
