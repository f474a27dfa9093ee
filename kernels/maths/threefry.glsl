// The Threefry-2x32 hash with 20 rounds, behind `vktrace.random`.

uvec2 np_threefry_round(uvec2 state, uint rotation) {
    uint sum = state.x + state.y;
    return uvec2(sum, ((state.y << rotation) | (state.y >> (32u - rotation))) ^ sum);
}

uvec2 np_threefry_block(uvec2 state, uvec4 rotations) {
    state = np_threefry_round(np_threefry_round(state, rotations.x), rotations.y);
    return np_threefry_round(np_threefry_round(state, rotations.z), rotations.w);
}

uvec2 np_threefry(uvec2 key, uvec2 counter) {
    const uvec4 odd = uvec4(13u, 15u, 26u, 6u);
    const uvec4 even = uvec4(17u, 29u, 16u, 24u);
    uint parity = key.x ^ key.y ^ 0x1BD11BDAu;
    uvec2 state = np_threefry_block(counter + key, odd) + uvec2(key.y, parity + 1u);
    state = np_threefry_block(state, even) + uvec2(parity, key.x + 2u);
    state = np_threefry_block(state, odd) + uvec2(key.x, key.y + 3u);
    state = np_threefry_block(state, even) + uvec2(key.y, parity + 4u);
    return np_threefry_block(state, odd) + uvec2(parity, key.x + 5u);
}

uint np_threefry_first(uint key_high, uint key_low, uint high, uint low) {
    return np_threefry(uvec2(key_high, key_low), uvec2(high, low)).x;
}

uint np_threefry_mixed(uint key_high, uint key_low, uint high, uint low) {
    uvec2 words = np_threefry(uvec2(key_high, key_low), uvec2(high, low));
    return words.x ^ words.y;
}
