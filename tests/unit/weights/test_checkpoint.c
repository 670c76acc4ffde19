#include "weights/checkpoint.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/numbers.h"

#include <ftw.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmocka.h>

#define SINGLE "model.safetensors"
#define INDEX "model.safetensors.index.json"
/* JSON here is written with single quotes. */
#define ENTRY(name, type, shape, offsets)                                                                    \
    "'" name "':{'dtype':'" type "','shape':[" shape "],'data_offsets':[" offsets "]}"
#define TWO_TENSORS                                                                                          \
    "{'__metadata__':{'a':'b'}," ENTRY("b", "F8_E4M3", "2,3", "8,14") "," ENTRY("a", "F32", "2", "0,8") "} " \
                                                                                                        " "

static kaon_error err;

static int enter_new_folder(void **state) {
    const char *parent = getenv("TMPDIR");
    char *folder = *state = xsprintf("%s/kaon-checkpoint-XXXXXX", parent ? parent : "/tmp");
    return mkdtemp(folder) ? chdir(folder) : -1;
}

static int remove_path(const char *path, const struct stat *info, int kind, struct FTW *place) {
    (void)info, (void)kind, (void)place;
    return remove(path);
}

static int remove_folder(void **state) {
    int result = nftw(*state, remove_path, 4, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return result;
}

static void append_json(buffer *out, const char *text) {
    for (; *text; text++)
        buffer_putc(out, *text == '\'' ? '"' : *text);
}

static void write_bytes(const char *name, const buffer *bytes) {
    assert_true(file_write(name, bytes->data ? bytes->data : "", bytes->len, &err));
}

static void write_text(const char *name, const char *text) {
    buffer bytes = {0};
    append_json(&bytes, text);
    write_bytes(name, &bytes);
    buffer_free(&bytes);
}

/* The data bytes are 0, 1, 2, ... */
static buffer make_shard(const char *header, int data_bytes) {
    buffer bytes = {0};
    buffer_append(&bytes, &(uint64_t){strlen(header)}, 8);
    append_json(&bytes, header);
    for (int i = 0; i < data_bytes; i++)
        buffer_putc(&bytes, (char)i);
    return bytes;
}

static void write_shard(const char *name, const char *header, int data_bytes) {
    buffer bytes = make_shard(header, data_bytes);
    write_bytes(name, &bytes);
    buffer_free(&bytes);
}

static void assert_said(const char *words) {
    assert_int_equal(err.status, KAON_INVALID);
    if (!strstr(err.message, words))
        fail_msg("\"%s\" lacks \"%s\"", err.message, words);
}

static void assert_refused(const char *only_prefix, const char *words) {
    assert_null(checkpoint_open(".", only_prefix, &err));
    assert_said(words);
}

static void tensors_are_found_with_their_bytes(void **state) {
    (void)state;
    write_shard(SINGLE, TWO_TENSORS, 14);
    checkpoint *c = checkpoint_open(".", NULL, &err);
    assert_non_null(c);
    const stored_tensor *b = checkpoint_find(c, "b");
    assert_int_equal(b->type, DT_FP8);
    assert_int_equal(b->n_dims, 2);
    assert_memory_equal(b->shape, ((int64_t[]){2, 3}), 2 * sizeof(int64_t));
    assert_int_equal(b->bytes, 6);
    assert_memory_equal(b->data, "\x08\x09\x0a\x0b\x0c\x0d", 6);
    char read_back[6];
    assert_int_equal(pread(b->fd, read_back, 6, b->file_offset), 6);
    assert_memory_equal(read_back, b->data, 6);
    assert_null(checkpoint_find(c, "__metadata__"));
    assert_null(checkpoint_take(c, "c"));
    checkpoint_close(c);
}

static void unused_tensors_are_named(void **state) {
    (void)state;
    write_shard(SINGLE, TWO_TENSORS, 14);
    checkpoint *c = checkpoint_open(".", NULL, &err);
    assert_non_null(checkpoint_find(c, "a"));
    assert_false(checkpoint_check_all_used(c, &err));
    assert_said("2 unused tensors: a, b");
    assert_non_null(checkpoint_take(c, "a"));
    checkpoint_skip(c, "c*");
    assert_false(checkpoint_check_all_used(c, &err));
    assert_said("1 unused tensor: b");
    checkpoint_skip(c, "[bc]*");
    assert_true(checkpoint_check_all_used(c, &err));
    checkpoint_close(c);
}

static void bad_headers_are_refused(void **state) {
    (void)state;
    static const struct {
        const char *header;
        int data_bytes;
        const char *words;
    } cases[] = {
        {"{}", 0, "has no tensor"},
        {"[]", 0, "not a safetensors file"},
        {"{'a':", 0, "header is not valid JSON"},
        {"{'a':7}", 0, "tensor a: it has no dtype"},
        {"{'a':{'dtype':'F32'}}", 0, "shape must be an array"},
        {"{" ENTRY("a", "F24", "1", "0,3") "}", 3, "dtype \"F24\" is unknown"},
        {"{" ENTRY("a", "U8", "-1", "0,1") "}", 1, "shape must hold integers"},
        {"{" ENTRY("a", "U8", "1.5", "0,1") "}", 1, "shape must hold integers"},
        {"{" ENTRY("a", "U8", "1,1,1,1,1,1,1,1,1", "0,1") "}", 1, "shape has 9 entries"},
        {"{" ENTRY("a", "U8", "4294967296,4294967296", "0,0") "}", 0, "shape is too large"},
        {"{" ENTRY("a", "BF16", "3", "0,4") "}", 4, "needs 6 bytes of BF16, and data_offsets give it 4"},
        {"{" ENTRY("a", "F4", "3", "0,1") "}", 1, "data_offsets give it 1"},
        {"{" ENTRY("a", "U8", "1", "1") "}", 1, "a start and an end"},
        {"{" ENTRY("a", "U8", "1", "1,0") "}", 1, "a start and an end"},
        {"{" ENTRY("a", "U8", "1", "9223372036854775806,9223372036854775807") "}", 1, "a start and an end"},
        {"{" ENTRY("a", "U8", "2", "0,2") "," ENTRY("b", "U8", "2", "1,3") "}", 3, "a and b overlap"},
        {"{" ENTRY("a", "U8", "1", "0,1") "," ENTRY("a", "U8", "1", "1,2") "}", 2, "duplicate"},
        {"{" ENTRY("a", "U8", "1", "4,5") "}", 5, "4 bytes before tensor a belong to no tensor"},
        {"{" ENTRY("a", "U8", "9", "0,9") "}", 4, "truncated: it has 65 bytes, and its header describes 70"},
        {"{" ENTRY("a", "U8", "1", "0,1") "}", 2, "too long"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        write_shard(SINGLE, cases[i].header, cases[i].data_bytes);
        assert_refused(NULL, cases[i].words);
    }
}

static void every_cut_is_called_a_truncation(void **state) {
    (void)state;
    buffer bytes = make_shard(TWO_TENSORS, 14);
    while (bytes.len > 0) {
        buffer_truncate(&bytes, bytes.len - 1);
        write_bytes(SINGLE, &bytes);
        assert_refused(NULL, SINGLE ": it is truncated");
    }
    buffer_free(&bytes);
}

static void a_changed_byte_never_gives_data_outside_the_file(void **state) {
    (void)state;
    int n_opened = 0;
    for (uint64_t seed = 0; seed < 2000; seed++) {
        buffer bytes = make_shard(TWO_TENSORS, 14);
        bytes.data[mix64(seed) % bytes.len] = "0123456789-,\"[]{}\xff"[mix64(~seed) % 19];
        write_bytes(SINGLE, &bytes);
        checkpoint *c = checkpoint_open(".", NULL, &err);
        const stored_tensor *b = c ? checkpoint_find(c, "b") : NULL;
        if (b) {
            n_opened++;
            assert_memory_equal(b->data, bytes.data + bytes.len - 6, (size_t)b->bytes);
        }
        checkpoint_close(c);
        buffer_free(&bytes);
    }
    assert_in_range(n_opened, 1, 1000);
}

static void foreign_files_are_explained(void **state) {
    (void)state;
    assert_refused(NULL, "has no " SINGLE " and no " INDEX);
    static const char *const cases[][3] = {
        {"pytorch_model-00001-of-00002.bin", "", "is a PyTorch pickle"},
        {"q4.gguf", "", "q4.gguf is a GGUF file"},
        {"adapter_model.safetensors", "", "LoRA adapter"},
        {"model-00001-of-00002.safetensors", "", "is named by no index"},
        {SINGLE, "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"},
        {SINGLE, "GGUF and the rest", "is a GGUF file"},
        {SINGLE, "PK\x03\x04 and the rest", "zip archive"},
        {SINGLE, "<!DOCTYPE html>", "web page"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        write_text(cases[i][0], cases[i][1]);
        assert_refused(NULL, cases[i][2]);
        assert_int_equal(unlink(cases[i][0]), 0);
    }
    assert_int_equal(symlink("gone", SINGLE), 0);
    assert_refused(NULL, SINGLE ": cannot open it");
    assert_int_equal(mkfifo("gone", 0600), 0);
    assert_refused(NULL, "not a plain file");
}

static void a_prefix_opens_only_its_own_shards(void **state) {
    (void)state;
    write_text(INDEX, "{'weight_map':{'a':'body','b':'body','mtp.w':'head','c':'head'}}");
    write_shard("head", "{" ENTRY("mtp.w", "I8", "1", "0,1") "," ENTRY("c", "U8", "", "1,2") "}", 2);
    assert_refused(NULL, "./body: cannot open it");
    assert_refused("vision.", "no tensor named vision.*");
    checkpoint *c = checkpoint_open(".", "mtp.", &err);
    assert_non_null(c);
    assert_int_equal(checkpoint_find(c, "mtp.w")->type, DT_OTHER);
    assert_string_equal(checkpoint_take(c, "mtp.w")->type_name, "I8");
    assert_true(checkpoint_check_all_used(c, &err));
    checkpoint_close(c);

    write_shard("body", TWO_TENSORS, 14);
    c = checkpoint_open(".", NULL, &err);
    assert_non_null(c);
    assert_false(checkpoint_check_all_used(c, &err));
    assert_said("4 unused tensors: a, b, mtp.w, c");
    checkpoint_close(c);
}

static void bad_indexes_are_refused(void **state) {
    (void)state;
    write_shard("one", TWO_TENSORS, 14);
    write_shard("twin", TWO_TENSORS, 14);
    write_shard("two", "{" ENTRY("c", "U8", "1", "0,1") "}", 1);
    static const char *const cases[][2] = {
        {"{'weight_map':", "not valid JSON"},
        {"{}", "weight_map must be an object"},
        {"{'weight_map':{'a':1}}", "a must be a string"},
        {"{'weight_map':{'a':'one\\u0000x'}}", "NUL"},
        {"{'weight_map':{'a':null}}", "not a file inside"},
        {"{'weight_map':{'a':'../one'}}", "not a file inside"},
        {"{'weight_map':{'a':'x/../../one'}}", "not a file inside"},
        {"{'weight_map':{'a':'/one'}}", "not a file inside"},
        {"{'weight_map':{'c':'one'}}", "puts tensor c in one, which does not hold it"},
        {"{'weight_map':{'a':'two','c':'one'}}", "puts tensor a in two, which does not hold it"},
        {"{'weight_map':{'a':'one','b':'twin'}}", "tensor a is in both ./one and ./twin"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        write_text(INDEX, cases[i][0]);
        assert_refused(NULL, cases[i][1]);
    }
}

static json_t *read_config(const char *overrides) {
    buffer text = {0};
    append_json(&text, overrides);
    json_t *config = checkpoint_read_config(".", text.data, &err);
    buffer_free(&text);
    return config;
}

static void overrides_merge_object_by_object(void **state) {
    (void)state;
    write_text("config.json", "{'both':1,'text_config':{'both':2,'layers':3,'rope':{'theta':4,'kind':5}}}");
    json_t *config =
        read_config("{'both':6,'layers':7,'rope':{'theta':8},'new':[9],'text_config':{'more':null}}");
    write_text(
        "config.json",
        "{'both':6,'text_config':{'both':6,'new':[9],'layers':7,'more':null,'rope':{'theta':8,'kind':5}}}");
    json_t *wanted = read_config("");
    assert_true(json_equal(config, wanted));
    json_decref(config);
    json_decref(wanted);
}

static void a_rotary_override_reaches_the_home_that_counts(void **state) {
    (void)state;
    static const char *const cases[][3] = {
        {"{'text_config':{'rope_parameters':{'rope_theta':1}}}", "{'rope_theta':2}",
         "{'text_config':{'rope_theta':2,'rope_parameters':{'rope_theta':2}}}"},
        {"{'text_config':{'rope_parameters':{'rope_theta':1}}}", "{'text_config':{'rope_theta':2}}",
         "{'text_config':{'rope_theta':2,'rope_parameters':{'rope_theta':2}}}"},
        {"{'rope_scaling':{'factor':8,'low':1}}", "{'rope_parameters':{'factor':4}}",
         "{'rope_scaling':{'factor':4,'low':1},'rope_parameters':{'factor':4}}"},
        {"{'rope_theta':1,'rope_scaling':null}", "{'rope_theta':2}", "{'rope_theta':2,'rope_scaling':null}"},
        {"{'rope_theta':1,'rope_scaling':{'factor':8}}", "{'rope_theta':2}",
         "{'rope_theta':2,'rope_scaling':{'factor':8}}"},
        {"{'rope_parameters':{'rope_type':'default'}}", "{'rope_parameters':{'type':'yarn'}}",
         "{'rope_parameters':{'rope_type':'yarn','type':'yarn'}}"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        write_text("config.json", cases[i][0]);
        json_t *config = read_config(cases[i][1]);
        write_text("config.json", cases[i][2]);
        json_t *wanted = read_config("");
        assert_true(json_equal(config, wanted));
        json_decref(config);
        json_decref(wanted);
    }
}

static void bad_configs_are_refused(void **state) {
    (void)state;
    assert_null(read_config(""));
    assert_said("has no config.json");
    static const char *const cases[][3] = {
        {"[]", "", "must hold a JSON object"},
        {"{'limit':[0, Infinity]}", "", "Python writes Infinity and NaN"},
        {"{'limit':-Infinity}", "", "Python writes Infinity and NaN"},
        {"{'limit':NaN}", "", "Python writes Infinity and NaN"},
        {"{}", "{layers:2}", "--hf-overrides is not valid JSON"},
        {"{}", "[]", "--hf-overrides must be a JSON object"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        write_text("config.json", cases[i][0]);
        assert_null(read_config(cases[i][1]));
        assert_said(cases[i][2]);
    }
}

#define IN_FOLDER(test) cmocka_unit_test_setup_teardown(test, enter_new_folder, remove_folder)

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_FOLDER(tensors_are_found_with_their_bytes),
        IN_FOLDER(unused_tensors_are_named),
        IN_FOLDER(bad_headers_are_refused),
        IN_FOLDER(every_cut_is_called_a_truncation),
        IN_FOLDER(a_changed_byte_never_gives_data_outside_the_file),
        IN_FOLDER(foreign_files_are_explained),
        IN_FOLDER(a_prefix_opens_only_its_own_shards),
        IN_FOLDER(bad_indexes_are_refused),
        IN_FOLDER(overrides_merge_object_by_object),
        IN_FOLDER(a_rotary_override_reaches_the_home_that_counts),
        IN_FOLDER(bad_configs_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
