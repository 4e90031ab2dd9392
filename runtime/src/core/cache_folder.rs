use std::path::PathBuf;

/// Where compiled kernels, models and tuning are kept. Anything in it can be deleted at any time.
pub fn cache_folder() -> Option<PathBuf> {
    let chosen = std::env::var_os("SHARDWRIGHT_CACHE").filter(|folder| !folder.is_empty());
    chosen
        .map(PathBuf::from)
        .or_else(|| Some(dirs::cache_dir()?.join("shardwright")))
}
