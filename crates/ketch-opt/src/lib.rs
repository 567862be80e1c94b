//! Internal to Ketch: graph rewrites that know no device.
