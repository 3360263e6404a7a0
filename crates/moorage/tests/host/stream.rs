use moorage::backend::host::Host;

#[test]
fn fences_of_the_host_stream_have_already_passed() {
    assert_eq!(Host::stream().fence().unwrap().poll(), Ok(true));
}
