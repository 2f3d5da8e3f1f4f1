//! Access rights on paths.

use serde::{Deserialize, Serialize};

/// A set of access rights, serialized as its bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Rights(u8);

bitflags::bitflags! {
    impl Rights: u8 {
        const READ = 1;
        const WRITE = 2;
        const FILE = Self::READ.bits() | Self::WRITE.bits();
        /// Connect to a Unix socket.
        const CONNECT = 4;
    }
}

impl Rights {
    /// The rights that a deny or ask on `self` restricts: restricting `READ` also restricts `WRITE`.
    pub fn get_restricted_rights(self) -> Self {
        if self.intersects(Self::READ) { self | Self::WRITE } else { self }
    }

    /// The rights that an allow on `self` grants: granting `WRITE` also grants `READ`.
    pub fn get_granted_rights(self) -> Self {
        if self.intersects(Self::WRITE) { self | Self::READ } else { self }
    }
}
