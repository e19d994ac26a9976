//! The executor inside the real engine, against the plain engine, with `berthd lend` as devices.

mod churn;
mod division;
mod families;
mod gpu;
mod granite;
mod guard;
mod kernels;
mod policies;
mod rig;
mod self_check;
mod traffic;
