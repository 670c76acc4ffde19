#include "text/chat_kimi_k3_turns.h"

#include "text/reply/markup.h"

#include <string.h>

static bool tokens_start_with(const tokenizer *t, const int32_t *ids, int32_t n, const char *text) {
    for (int32_t i = 0; i < n && *text; i++) {
        size_t len;
        const char *bytes = tokenizer_bytes(t, ids[i], &len);
        len = strnlen(text, len);
        if (!len || memcmp(bytes, text, len) != 0)
            return false;
        text += len;
    }
    return !*text;
}

#define HEADER(role) K3_OPEN "message role=\"" role "\""

turn_places kimi_k3_find_turns(const tokenizer *t, const int32_t *ids, int32_t n) {
    int32_t open = tokenizer_find_added(t, K3_OPEN), first_demand = 0;
    turn_places places = {0};
    bool has_user = false;
    for (int32_t i = 0; i < n; i++) {
        if (ids[i] != open || !tokens_start_with(t, ids + i, n - i, K3_OPEN "message"))
            continue;
        if (tokens_start_with(t, ids + i, n - i, HEADER("assistant")))
            places.header = first_demand ? first_demand : i;
        if (!has_user && tokens_start_with(t, ids + i, n - i, HEADER("user"))) {
            has_user = true;
            places.first_user = i;
        }
        bool is_demand = tokens_start_with(t, ids + i, n - i, HEADER("system") " type=\"tool-choice\"") ||
                         tokens_start_with(t, ids + i, n - i, HEADER("system") " type=\"response-format\"");
        first_demand = !is_demand ? 0 : first_demand ? first_demand : i;
    }
    if (places.first_user > places.header)
        places.first_user = 0;
    return places;
}
