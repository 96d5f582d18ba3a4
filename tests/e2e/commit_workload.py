"""Makes many one-row commits over one connection."""

import wire


def overwrite_table(stub, table, number, label=""):
    """Replaces the rows of `table` with `number`, and returns the session and its result."""
    target = wire.pb.Target(project="default", table=table)
    request = wire.pb.CreateUploadRequest(target=target, mode=wire.pb.MODE_OVERWRITE, label=label)
    session = stub.CreateUpload(request).session
    stub.WriteBlock(iter(wire.build_block_messages(session, 0, [wire.build_int_batch([number])])))
    return session, stub.Commit(wire.pb.CommitRequest(session=session, blocks=[0]))
