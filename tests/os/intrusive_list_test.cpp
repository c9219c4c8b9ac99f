// The order of the intrusive lists, and changes to them during a walk.
#include "os/intrusive_list.h"

#include <string>

#include "support/testing.h"

namespace farblock::os {
namespace {

struct Element {
  char name;
  Element* next = nullptr;
  IntrusiveList<Element>::Entry entry{this};
};

std::string pop_all(IntrusiveFifo<Element>& fifo) {
  std::string names;
  while (const Element* element = fifo.try_pop()) names += element->name;
  return names;
}

std::string names_in(IntrusiveList<Element>& list) {
  std::string names;
  list.for_each([&](const Element& element) { names += element.name; });
  return names;
}

TEST(IntrusiveFifo, keeps_the_order_and_can_be_refilled_from_either_end) {
  Element a{'a'}, b{'b'}, c{'c'};
  IntrusiveFifo<Element> fifo;
  fifo.push(a);
  fifo.push(b);
  fifo.push_front(c);
  EXPECT_EQ(fifo.front().name, 'c');
  EXPECT_EQ(pop_all(fifo), "cab");
  fifo.push_front(a);
  fifo.push(c);
  EXPECT_EQ(pop_all(fifo), "ac");
}

TEST(IntrusiveFifo, removes_an_element_from_any_position) {
  for (const auto& [index, left] : {std::pair{0, "bcd"}, {1, "acd"}, {2, "abd"}}) {
    Element elements[] = {{'a'}, {'b'}, {'c'}};
    Element d{'d'};
    IntrusiveFifo<Element> fifo;
    EXPECT_FALSE(fifo.remove(d));
    for (Element& element : elements) fifo.push(element);
    EXPECT_TRUE(fifo.remove(elements[index]));
    EXPECT_FALSE(fifo.remove(elements[index]));
    fifo.push(d);
    EXPECT_EQ(pop_all(fifo), left);
  }
}

TEST(IntrusiveList, holds_an_element_once_and_until_it_is_destroyed) {
  IntrusiveList<Element> list;
  Element a{'a'};
  {
    Element b{'b'};
    list.add(b.entry);
    list.add(a.entry);
    list.add(b.entry);
    EXPECT_EQ(names_in(list), "ba");
  }
  EXPECT_EQ(list.front().name, 'a');
  a.entry.unlink();
  EXPECT_TRUE(list.empty());
}

TEST(IntrusiveList, drain_skips_what_is_unlinked_and_keeps_what_is_added) {
  IntrusiveList<Element> list;
  Element a{'a'}, b{'b'}, c{'c'};
  for (Element* element : {&a, &b, &c}) list.add(element->entry);
  std::string visited;
  list.drain([&](Element& element) {
    visited += element.name;
    b.entry.unlink();
    list.add(element.entry);
  });
  EXPECT_EQ(visited, "ac");
  EXPECT_EQ(names_in(list), "ac");
}

}  // namespace
}  // namespace farblock::os
