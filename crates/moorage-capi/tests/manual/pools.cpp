#include <moorage.hpp>

int main() {
BLOCK
}
