//! Names the extension, so that a library that links to its C API gets the copy that Python has loaded.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libmoorage_python.so");
}
