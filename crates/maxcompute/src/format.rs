//! The row formats, and the clients whose Arrow layouts differ.

/// The SDK that sent a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientKind {
    /// The Python SDK. In Arrow, it gives `DECIMAL(p,0)` a scale of 18.
    PyOdps,
    /// The Java SDK.
    Java,
    /// Any other client. It cannot transfer `DECIMAL(p,0)` in Arrow, since its scale is unknown.
    Other,
}

impl ClientKind {
    /// Identifies the client by its `User-Agent` header.
    pub fn from_user_agent(user_agent: Option<&str>) -> Self {
        match user_agent {
            Some(text) if text.contains("pyodps/") => Self::PyOdps,
            Some(text) if text.contains("JavaSDK") => Self::Java,
            _ => Self::Other,
        }
    }
}

/// The format of the rows in a body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WireFormat {
    /// Records of protobuf-style fields, each with a CRC, and then a footer.
    Records,
    /// Arrow IPC record batches with no schema message, in chunks that each have a CRC.
    Arrow(ClientKind),
    /// Like [`Self::Arrow`], but a timestamp column is a struct of seconds and nanoseconds. Only
    /// instance downloads use it.
    InstanceArrow(ClientKind),
    /// A standard Arrow IPC stream. Only previews use it.
    Preview(ClientKind),
}
