//! HMAC-SHA256 from Zig's standard library, which builds for every device and needs nothing there.
const crypto = @import("std").crypto;

export fn hmac_sha256(out: *[32]u8, key: [*]const u8, key_size: usize, text: [*]const u8, size: usize) void {
    crypto.auth.hmac.sha2.HmacSha256.create(out, text[0..size], key[0..key_size]);
}

export fn digests_match(a: *const [32]u8, b: *const [32]u8) bool {
    return crypto.timing_safe.eql([32]u8, a.*, b.*);
}
