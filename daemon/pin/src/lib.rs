//! Page-locked host memory, within a lease.
