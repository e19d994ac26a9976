mod prefixes;
mod properties;
mod steps;
mod world;
