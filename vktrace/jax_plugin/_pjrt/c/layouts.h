/* The memory and the layout that an array gets. */

static Memory *memory_of(Device *device) { return *(Memory *const *)device->memories.items; }

static Error *find_row_major(Client *client, Span shape, Layout **layout) {
    if (shape.count >= client->row_major.count)
        return new_error(UNIMPLEMENTED, TEXT("The array has more axes than NumPy allows."));
    *layout = ((Layout *const *)client->row_major.items)[shape.count];
    return NULL;
}

static Error *default_layout(DefaultLayoutArguments *arguments) {
    return find_row_major(arguments->client, arguments->shape, &arguments->layout);
}

/* A transfer moves bytes as they lie. jaxlib changes a layout by running a program. */
static Error *require_layout(RequestedLayout *requested, Layout *layout) {
    Span order = layout->minor_to_major;
    bool is_same = !requested ? layout->is_row_major
                              : !requested->kind && !requested->tile_count &&
                                    requested->minor_to_major.count == order.count &&
                                    (!order.count || !memcmp(requested->minor_to_major.items, order.items,
                                                             order.count * sizeof(int64_t)));
    return is_same ? NULL : new_error(UNIMPLEMENTED, TEXT("A transfer cannot change an array's layout."));
}
