#include "text/jinja/operators.h"

#include "text/jinja/origin.h"
#include "text/jinja/strings.h"
#include "text/jinja/writers.h"

#include <math.h>

const char *operator_symbol(binary_operator op) {
    static const char *const symbols[] = {"==", "!=", "<", "<=", ">", ">=", "in", "not in",
                                          "+",  "-",  "~", "*",  "/", "//", "%",  "**"};
    return symbols[op];
}

bool operator_compare(run *r, binary_operator op, value a, value b) {
    if (op == OP_EQUAL || op == OP_NOT_EQUAL)
        return value_equals(r, a, b) == (op == OP_EQUAL);
    if (op == OP_IN || op == OP_NOT_IN)
        return value_contains(r, b, a) == (op == OP_IN);
    int order = value_order(r, a, b);
    if (order == 0)
        return op == OP_LESS_EQUAL || op == OP_GREATER_EQUAL;
    return order == (op == OP_LESS || op == OP_LESS_EQUAL ? -1 : 1);
}

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result) {
    for (*result = 1; exponent; exponent >>= 1) {
        if ((exponent & 1) && __builtin_mul_overflow(*result, base, result))
            return true;
        if (exponent > 1 && __builtin_mul_overflow(base, base, &base))
            return true;
    }
    return false;
}

/* Python rounds quotients down, and gives a remainder the divisor's sign. */
static bool division_overflows(binary_operator op, int64_t a, int64_t b, int64_t *result) {
    if (b == -1)
        return __builtin_mul_overflow(a, op == OP_MODULO ? 0 : -1, result);
    bool adjust = a % b != 0 && (a < 0) != (b < 0);
    *result = op == OP_MODULO ? a % b + (adjust ? b : 0) : a / b - adjust;
    return false;
}

static value integer_arithmetic(run *r, binary_operator op, int64_t a, int64_t b) {
    int64_t result;
    bool overflow = op == OP_ADD        ? __builtin_add_overflow(a, b, &result)
                    : op == OP_SUBTRACT ? __builtin_sub_overflow(a, b, &result)
                    : op == OP_MULTIPLY ? __builtin_mul_overflow(a, b, &result)
                    : op == OP_POWER    ? power_overflows(a, b, &result)
                                        : division_overflows(op, a, b, &result);
    if (overflow)
        run_fail(r, "the result of %s does not fit a 64-bit integer", operator_symbol(op));
    return value_int(result);
}

static double float_division(binary_operator op, double a, double b) {
    double remainder = fmod(a, b), quotient = (a - remainder) / b;
    if (remainder != 0 && (b < 0) != (remainder < 0)) {
        remainder += b;
        quotient -= 1;
    }
    if (op == OP_MODULO)
        return remainder != 0 ? remainder : copysign(0, b);
    return quotient != 0 ? round(quotient) : copysign(0, a / b);
}

static double float_arithmetic(run *r, binary_operator op, double a, double b) {
    switch (op) {
    case OP_ADD:
        return a + b;
    case OP_SUBTRACT:
        return a - b;
    case OP_MULTIPLY:
        return a * b;
    case OP_DIVIDE:
        return a / b;
    case OP_POWER:
        if (!isfinite(pow(a, b)))
            run_fail(r, "the result of ** is not a finite number");
        return pow(a, b);
    default:
        return float_division(op, a, b);
    }
}

static value arithmetic(run *r, binary_operator op, value a, value b) {
    if ((op == OP_DIVIDE || op == OP_FLOOR_DIVIDE || op == OP_MODULO) && !value_is_true(b))
        run_fail(r, "division by zero");
    if (value_is_integral(a) && value_is_integral(b) && op != OP_DIVIDE && (op != OP_POWER || b.integer >= 0))
        return integer_arithmetic(r, op, a.integer, b.integer);
    return value_float(float_arithmetic(r, op, value_real(a), value_real(b)));
}

static bool can_concatenate(value v) {
    return v.kind == VALUE_STRING || v.kind == VALUE_LIST || v.kind == VALUE_TUPLE;
}

static value repeat(run *r, value sequence, int64_t times) {
    size_t count = times > 0 && sequence.len ? (size_t)times : 0;
    size_t bytes = sequence.len * (sequence.kind == VALUE_STRING ? 1 : sizeof(value));
    size_t total;
    value copies =
        origin_alloc(r, __builtin_mul_overflow(count, bytes, &total) ? SIZE_MAX : total, sequence.origin);
    run_charge(r, count + count * bytes / RUN_BYTES_PER_STEP);
    for (size_t i = 0; i < count; i++)
        origin_copy(copies, i * bytes, sequence, bytes);
    sequence.text = copies.text;
    sequence.origin = copies.origin;
    sequence.len *= (uint32_t)count;
    sequence.may_grow = false;
    return sequence;
}

static value add_sequences(run *r, value a, value b) {
    if (!a.is_markup && !b.is_markup)
        return value_concat(r, a, b);
    value sum = value_concat(r, string_escape(r, a), string_escape(r, b));
    sum.is_markup = true;
    return sum;
}

value operator_apply(run *r, binary_operator op, value a, value b) {
    if (op == OP_JOIN) {
        value joined = value_concat(r, value_to_string(r, a), value_to_string(r, b));
        joined.is_markup = false;
        return joined;
    }
    if (value_is_number(a) && value_is_number(b))
        return arithmetic(r, op, a, b);
    if (op == OP_ADD && a.kind == b.kind && can_concatenate(a))
        return add_sequences(r, a, b);
    if (op == OP_MULTIPLY && can_concatenate(a) && value_is_integral(b))
        return repeat(r, a, b.integer);
    if (op == OP_MULTIPLY && can_concatenate(b) && value_is_integral(a))
        return repeat(r, b, a.integer);
    if (op == OP_MODULO && a.kind == VALUE_STRING)
        return format_percent(r, a, b);
    if (a.kind == VALUE_UNDEFINED || b.kind == VALUE_UNDEFINED)
        value_reject(r, a.kind == VALUE_UNDEFINED ? a : b, "compute with");
    run_fail(r, "cannot compute %s %s %s", value_type(a), operator_symbol(op), value_type(b));
}

value operator_sign(run *r, value v, bool negate) {
    if (!value_is_number(v))
        value_reject(r, v, "put a sign before");
    return arithmetic(r, OP_MULTIPLY, v, value_int(negate ? -1 : 1));
}
