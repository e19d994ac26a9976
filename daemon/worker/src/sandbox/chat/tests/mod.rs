mod answers;
mod formats;
mod schemas;
mod scripted;
