// NIXL's agents in C++, on the real library. .ci/steps/nixl runs it.

#include <moorage.hpp>

#include "expect.h"

int main() {
    const moorage::nixl_agent lender("lender"), owner("reader");
    const auto reader = moorage::nixl_agent::wrap(owner.raw());
    const moorage::domain nixl = lender.domain();
    const auto exposed = moorage::domains().require(nixl, MOORAGE_ACCESS_READ | MOORAGE_ACCESS_WRITE);
    char text[] = "hello", back[sizeof text] = "";
    const auto region = moorage::region::borrow(moorage::host_span(text, sizeof text), exposed);
    moorage::range_loan lent = region.lend(MOORAGE_ACCESS_READ);

    const moorage::rma peer = reader.connect(lender.address());
    EXPECT(*moorage::nixl_keys(peer, {lent.descriptor}).peer_name());
    const moorage::list_descriptor list({lent.descriptor}, MOORAGE_ACCESS_READ);
    auto [done, end] = moorage::ticket::create();
    const moorage::transfer get = peer.get(list, {moorage::host_span(back, sizeof back)}, std::move(done));
    while (!end.poll()) reader.progress();
    EXPECT(get.poll() && strcmp(back, text) == 0);
    lent.ticket.complete();
}
