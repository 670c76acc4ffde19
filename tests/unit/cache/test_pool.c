#include "base/buffer.h"
#include "base/numbers.h"
#include "cache/pool.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

static void pages_fill_broken_runs_first(void **state) {
    (void)state;
    page_pool *p = pool_new(12, 4, 0);
    assert_int_equal(pool_take_slot(p), 0);
    assert_int_equal(pool_take_page(p), 4);
    pool_give_slot(p, 0);
    for (int page = 5; page < 8; page++)
        assert_int_equal(pool_take_page(p), page);
    assert_int_equal(pool_take_page(p), 0);
    assert_int_equal(pool_free_pages(p), 7);
    assert_int_equal(pool_free_slots(p), 1);
    assert_int_equal(pool_take_slot(p), 8);
    pool_free(p);
}

static void scattered_pages_make_no_slot(void **state) {
    (void)state;
    page_pool *p = pool_new(10, 4, 0);
    const int order[] = {8, 9, 0, 1, 2, 3, 4};
    for (int i = 0; i < COUNT_OF(order); i++)
        assert_int_equal(pool_take_page(p), order[i]);
    for (int page = 1; page < 4; page++)
        pool_give_page(p, page);
    assert_int_equal(pool_free_pages(p), 6);
    assert_int_equal(pool_free_slots(p), 0);
    pool_give_page(p, 4);
    assert_int_equal(pool_take_slot(p), 4);
    pool_free(p);
}

static bool is_not_pinned(const void *pinned, int32_t page) {
    return page != *(const int32_t *)pinned;
}

static void the_emptiest_run_without_a_pin_is_vacated(void **state) {
    (void)state;
    page_pool *p = pool_new(12, 4, 0);
    while (pool_free_pages(p) > 0)
        pool_take_page(p);
    const int32_t given[] = {0, 5, 6, 8, 9, 11}, pinned = 10;
    for (int i = 0; i < COUNT_OF(given); i++)
        pool_give_page(p, given[i]);
    int32_t moved_to[4], slot = pool_vacate_slot(p, is_not_pinned, &pinned, moved_to);
    assert_int_equal(slot, 4);
    assert_memory_equal(moved_to, ((int32_t[]){0, -1, -1, 8}), sizeof moved_to);
    kaon_error err;
    assert_true(pool_audit(p, (int32_t[]){0, 1, 2, 3, 8, 10}, 6, &slot, 1, &err));
    pool_free(p);
}

static void reserved_runs_hold_only_slots(void **state) {
    (void)state;
    page_pool *p = pool_new(14, 3, 2);
    assert_int_equal(pool_free_slots(p), 2);
    assert_int_equal(pool_take_slot(p), 0);
    assert_int_equal(pool_take_slot(p), 3);
    assert_int_equal(pool_free_slots(p), 0);
    assert_int_equal(pool_free_pages(p), 8);
    pool_give_slot(p, 0);
    while (pool_free_pages(p) > 0)
        assert_in_range(pool_take_page(p), 6, 13);
    assert_int_equal(pool_free_slots(p), 1);
    pool_free(p);
}

static void without_slots_the_lowest_page_goes_first(void **state) {
    (void)state;
    page_pool *p = pool_new(1000, 0, 0);
    for (int page = 0; page < 200; page++)
        assert_int_equal(pool_take_page(p), page);
    for (int page = 0; page < 64; page++)
        pool_give_page(p, page);
    assert_int_equal(pool_take_page(p), 0);
    assert_int_equal(pool_take_slot(p), 0);
    assert_int_equal(pool_free_pages(p), 1000 - 137);
    pool_free(p);
}

static void audit_finds_faults(void **state) {
    (void)state;
    page_pool *p = pool_new(12, 4, 0);
    int32_t slot = pool_take_slot(p), page = pool_take_page(p);
    kaon_error err;
    assert_true(pool_audit(p, &page, 1, &slot, 1, &err));
    assert_false(pool_audit(p, NULL, 0, &slot, 1, &err));
    assert_string_equal(err.message, "page 4 is lost");
    assert_false(pool_audit(p, (int32_t[]){page, page}, 2, &slot, 1, &err));
    assert_string_equal(err.message, "page 4 is held twice");
    assert_false(pool_audit(p, (int32_t[]){page, 5}, 2, &slot, 1, &err));
    assert_string_equal(err.message, "page 5 is both held and free");
    assert_false(pool_audit(p, &page, 1, NULL, 0, &err));
    assert_non_null(strstr(err.message, "run 0"));
    pool_free(p);
}

static int32_t remove_any(token_list *list, uint64_t draw) {
    int32_t *at = &list->ids[draw % (uint64_t)list->n], value = *at;
    *at = list->ids[--list->n];
    return value;
}

static void random_traffic_keeps_the_books(void **state) {
    (void)state;
    const int shapes[][3] = {{300, 0, 0}, {300, 1, 0}, {300, 7, 0}, {300, 7, 5}, {400, 72, 0}};
    for (int shape = 0; shape < COUNT_OF(shapes); shape++) {
        page_pool *p = pool_new(shapes[shape][0], shapes[shape][1], shapes[shape][2]);
        token_list pages = {0}, slots = {0};
        for (int turn = 0; turn < 6000; turn++) {
            uint64_t draw = mix64((uint64_t)shape << 32 | (uint64_t)turn);
            bool filling = turn / 1000 % 2 == 0;
            bool take = (draw % 8 != 0) == filling, slot = (draw >> 8) % 10 == 0;
            if (take && slot && pool_free_slots(p) > 0)
                token_list_push(&slots, pool_take_slot(p));
            else if (take && !slot && pool_free_pages(p) > 0)
                token_list_push(&pages, pool_take_page(p));
            else if (!take && slot && slots.n > 0)
                pool_give_slot(p, remove_any(&slots, draw >> 16));
            else if (!take && !slot && pages.n > 0)
                pool_give_page(p, remove_any(&pages, draw >> 16));
            kaon_error err;
            if (!pool_audit(p, pages.ids, pages.n, slots.ids, slots.n, &err))
                fail_msg("shape %d, turn %d: %s", shape, turn, err.message);
        }
        token_list_free(&pages);
        token_list_free(&slots);
        pool_free(p);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pages_fill_broken_runs_first),
        cmocka_unit_test(scattered_pages_make_no_slot),
        cmocka_unit_test(the_emptiest_run_without_a_pin_is_vacated),
        cmocka_unit_test(reserved_runs_hold_only_slots),
        cmocka_unit_test(without_slots_the_lowest_page_goes_first),
        cmocka_unit_test(audit_finds_faults),
        cmocka_unit_test(random_traffic_keeps_the_books),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
