//! Whether the libraries that were found can work with the driver.

use super::{blas, driver, nvrtc};
use crate::core::{Error, Result};

/// As major and minor.
pub(crate) type Release = (usize, usize);

/// Earlier ones make wrong code with no warning. Up to 12.4, `across_lanes` compares a key with a
/// stale register, and 12.0 also converts the address of a `__grid_constant__` twice.
const OLDEST_NVRTC: Release = (12, 5);
const OLDEST_BLAS: Release = (12, 0);

/// Libraries give 12.9.1 as 120901.
pub(crate) fn of_number(number: usize) -> Release {
    (number / 10_000, number % 10_000 / 100)
}

pub(crate) fn nvrtc() -> Result<Release> {
    let driver = driver::version().ok();
    suited("NVRTC", nvrtc::version()?, OLDEST_NVRTC, driver)
}

/// Whether NVRTC can compile for a card.
pub(crate) fn check_nvrtc_knows(card: &str, sm: usize) -> Result<()> {
    let (major, minor) = nvrtc()?;
    if !nvrtc::architectures()?.contains(&sm) {
        return Err(Error::Device(format!(
            "NVRTC {major}.{minor} cannot compile for the {card}, which is sm_{sm}: install that of a \
             later CUDA release; LD_LIBRARY_PATH decides which is loaded"
        )));
    }
    Ok(())
}

pub(crate) fn blas() -> Result<Release> {
    let driver = driver::version().ok();
    suited("cuBLASLt", blas::version()?, OLDEST_BLAS, driver)
}

/// A newer minor release works, since kernels are compiled to machine code.
fn suited(
    library: &str,
    found: Release,
    oldest: Release,
    driver: Option<Release>,
) -> Result<Release> {
    let fault = match driver {
        _ if found < oldest => format!("{}.{} or later is needed", oldest.0, oldest.1),
        Some((major, minor)) if found.0 > major => {
            format!("the driver runs only CUDA {major}.{minor}")
        }
        _ => return Ok(found),
    };
    let (major, minor) = found;
    Err(Error::Device(format!(
        "{library} is of CUDA {major}.{minor}, but {fault}; LD_LIBRARY_PATH decides which is loaded"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nvrtc_under(driver: Release, found: Release) -> Result<Release> {
        suited("NVRTC", found, OLDEST_NVRTC, Some(driver))
    }

    #[test]
    fn only_the_major_release_must_suit_the_driver() {
        for (driver, found) in [((12, 4), (12, 5)), ((12, 4), (12, 9)), ((13, 0), (12, 9))] {
            assert_eq!(nvrtc_under(driver, found).unwrap(), found);
        }
        let error = nvrtc_under((12, 4), (13, 0)).unwrap_err().to_string();
        assert!(error.contains("13.0, but the driver runs only CUDA 12.4"));
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn a_card_is_refused_unless_nvrtc_compiles_for_it() {
        check_nvrtc_knows("H100", 90).unwrap();
        let error = check_nvrtc_knows("X1", 990).unwrap_err().to_string();
        assert!(
            error.contains("cannot compile for the X1, which is sm_990"),
            "{error}"
        );
    }

    #[test]
    fn a_compiler_that_makes_wrong_code_is_refused() {
        for (major, minor) in [(11, 8), (12, 0), (12, 4)] {
            let error = nvrtc_under((12, 4), (major, minor)).unwrap_err();
            let cause = format!("{major}.{minor}, but 12.5 or later is needed");
            assert!(error.to_string().contains(&cause), "{error}");
        }
    }
}
