//! End-to-end tests of berthd and ctl.
