//! Names the shared library, so that programs record that name and not a path.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libmoorage.so");
}
